//! Holds a JSON value to a structural schema, and names the first field that does not fit.

use serde_json::{Map, Value};

use crate::Invalid;

pub(super) fn check(path: &str, value: &Value, schema: &Value) -> Result<(), Invalid> {
    let refuse = |problem: String| Err(Invalid::new(path, problem));
    let int_or_string = schema["x-kubernetes-int-or-string"] == true;
    if let Some(allowed) = schema["enum"].as_array().filter(|allowed| !allowed.contains(value)) {
        let allowed: Vec<_> = allowed.iter().map(Value::to_string).collect();
        return refuse(format!("{} must be one of {}", show(value), allowed.join(", ").replace('"', "")));
    }
    match (schema["type"].as_str(), value) {
        (Some("object"), Value::Object(fields)) => check_object(path, fields, schema),
        (Some("array"), Value::Array(items)) => check_array(path, items, schema),
        (kind, Value::String(text)) if kind == Some("string") || int_or_string => {
            check_count(path, text.chars().count(), "characters", &schema["minLength"], &schema["maxLength"])
        }
        (Some("integer"), Value::Number(number)) if !number.is_f64() => {
            match (schema["minimum"].as_f64(), number.as_f64(), schema["maximum"].as_f64()) {
                (Some(min), Some(n), Some(max)) if n < min || n > max => {
                    refuse(format!("{number} must be from {min} to {max}"))
                }
                _ => Ok(()),
            }
        }
        (Some("boolean"), Value::Bool(_)) => Ok(()),
        (_, Value::Number(number)) if int_or_string && number.is_i64() => Ok(()),
        (kind, _) => {
            let wanted = match kind {
                Some("object") => "a map",
                Some("array") => "a list",
                Some("string") if value.is_number() || value.is_boolean() => "a string: put it in quotes",
                Some("string") => "a string",
                Some("integer") => "a whole number",
                Some("boolean") => "true or false",
                _ => "a whole number or a string",
            };
            refuse(format!("{} must be {wanted}", show(value)))
        }
    }
}

fn check_object(path: &str, fields: &Map<String, Value>, schema: &Value) -> Result<(), Invalid> {
    check_count(path, fields.len(), "entries", &Value::Null, &schema["maxProperties"])?;
    for (name, value) in fields {
        let Some(field) = schema["properties"].get(name).or(schema.get("additionalProperties")) else {
            let known: Vec<_> = schema["properties"].as_object().into_iter().flat_map(Map::keys).collect();
            return Err(unknown_field(&format!("{path}."), name, &known));
        };
        check(&format!("{path}.{name}"), value, field)?;
    }
    let mut required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    match required.find(|name| !fields.contains_key(*name)) {
        Some(name) => Err(Invalid::new(format!("{path}.{name}"), "is required")),
        None => Ok(()),
    }
}

fn check_array(path: &str, items: &[Value], schema: &Value) -> Result<(), Invalid> {
    check_count(path, items.len(), "entries", &schema["minItems"], &schema["maxItems"])?;
    let unique = matches!(schema["x-kubernetes-list-type"].as_str(), Some("set" | "map"));
    let key = schema["x-kubernetes-list-map-keys"][0].as_str();
    let identity = |index: usize| key.map_or(&items[index], |key| &items[index][key]);
    for (index, item) in items.iter().enumerate() {
        let path = format!("{path}[{index}]");
        check(&path, item, &schema["items"])?;
        if unique && (0..index).any(|earlier| identity(earlier) == identity(index)) {
            return Err(Invalid::new(path, format!("duplicate {} {}", key.unwrap_or("value"), identity(index))));
        }
    }
    Ok(())
}

fn check_count(path: &str, count: usize, unit: &str, min: &Value, max: &Value) -> Result<(), Invalid> {
    let count = count as u64;
    match (min.as_u64(), max.as_u64()) {
        (Some(min), _) if count < min => Err(Invalid::new(path, "must not be empty")),
        (_, Some(max)) if count > max => Err(Invalid::new(path, format!("has {count} {unit} and may have {max}"))),
        _ => Ok(()),
    }
}

fn show(value: &Value) -> String {
    match value {
        Value::Object(_) => "this map".into(),
        Value::Array(_) => "this list".into(),
        scalar => scalar.to_string(),
    }
}

/// Refuses the field `name`, and offers the known one that it is nearest to.
pub(crate) fn unknown_field(prefix: &str, name: &str, known: &[impl AsRef<str>]) -> Invalid {
    let known: Vec<&str> = known.iter().map(AsRef::as_ref).collect();
    let nearest = known.iter().map(|field| (distance(name, field), field)).min();
    let advice = match nearest {
        Some((distance, field)) if distance <= 1 + field.len() / 3 => format!("did you mean {field}?"),
        _ => format!("the fields here are {}", known.join(", ")),
    };
    Invalid::new(format!("{prefix}{name}"), format!("unknown field; {advice}"))
}

/// The Levenshtein distance, ignoring case.
fn distance(from: &str, to: &str) -> usize {
    let mut row: Vec<usize> = (0..=to.len()).collect();
    for (i, a) in from.bytes().enumerate() {
        let mut diagonal = std::mem::replace(&mut row[0], i + 1);
        for (j, b) in to.bytes().enumerate() {
            let best = (diagonal + usize::from(!a.eq_ignore_ascii_case(&b))).min(row[j] + 1).min(row[j + 1] + 1);
            diagonal = std::mem::replace(&mut row[j + 1], best);
        }
    }
    row[to.len()]
}
