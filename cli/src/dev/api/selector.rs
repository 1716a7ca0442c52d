//! Which objects a list or a watch is about: a namespace, a label selector and a field selector.

use std::collections::BTreeSet;

use serde_json::Value;

use super::api_error::ApiError;
use laneway_crds::metadata::{is_label_key, is_label_value};

#[derive(Default)]
pub struct Selector(Vec<Term>);

struct Term {
    /// A JSON pointer into the object.
    pointer: String,
    /// The values that match; `None` for any.
    values: Option<BTreeSet<String>>,
    negated: bool,
}

impl Selector {
    pub fn parse(namespace: Option<&str>, labels: &str, fields: &str) -> Result<Self, ApiError> {
        let mut terms = Vec::new();
        if let Some(namespace) = namespace {
            let values = Some([namespace.to_owned()].into());
            terms.push(Term { pointer: "/metadata/namespace".into(), values, negated: false });
        }
        for text in split(labels) {
            let (key, values, negated) = requirement(text);
            if !is_label_key(key) || !values.iter().flatten().all(|value| is_label_value(value)) {
                return Err(ApiError::bad_request(format!("unable to parse requirement {text:?}")));
            }
            terms.push(Term { pointer: format!("/metadata/labels/{}", key.replace('/', "~1")), values, negated });
        }
        for text in split(fields) {
            let (field @ ("metadata.name" | "metadata.namespace"), values @ Some(_), negated) = requirement(text)
            else {
                return Err(ApiError::unsupported(format!("the field selector {text:?}")));
            };
            terms.push(Term { pointer: format!("/{}", field.replace('.', "/")), values, negated });
        }
        Ok(Self(terms))
    }

    pub fn matches(&self, object: &Value) -> bool {
        self.0.iter().all(|term| {
            let value = object.pointer(&term.pointer).and_then(Value::as_str);
            value.is_some_and(|value| term.values.as_ref().is_none_or(|values| values.contains(value))) != term.negated
        })
    }
}

/// Splits at the commas outside parentheses.
fn split(selector: &str) -> impl Iterator<Item = &str> {
    let mut in_set = false;
    let separates = move |c| {
        in_set = c == '(' || in_set && c != ')';
        c == ',' && !in_set
    };
    selector.split(separates).map(str::trim).filter(|text| !text.is_empty())
}

/// The key, the values and the negation of `k`, `!k`, `k=v`, `k==v`, `k!=v`, `k in (v,w)` or `k notin (v,w)`.
fn requirement(text: &str) -> (&str, Option<BTreeSet<String>>, bool) {
    for (operator, negated) in [("!=", true), ("==", false), ("=", false)] {
        if let Some((key, value)) = text.split_once(operator) {
            return (key.trim(), Some([value.trim().to_owned()].into()), negated);
        }
    }
    if let Some((head, set)) = text.strip_suffix(')').and_then(|text| text.split_once('('))
        && let Some((key, operator @ ("in" | "notin"))) = head.trim().rsplit_once(' ')
    {
        return (key.trim(), Some(set.split(',').map(|value| value.trim().to_owned()).collect()), operator == "notin");
    }
    text.strip_prefix('!').map_or((text, None, false), |key| (key.trim(), None, true))
}
