//! The names and labels that Kubernetes takes.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::ObjectMeta;

/// Says which name or label Kubernetes would refuse.
pub fn check(metadata: &ObjectMeta) -> Result<(), String> {
    let name = metadata.name.as_deref().unwrap_or_default();
    if !is_subdomain(name) {
        return Err(format!("metadata.name: {name:?} must be at most 253 lower-case letters, digits, '-' and '.'"));
    }
    if let Some(namespace) = metadata.namespace.as_deref().filter(|name| name.len() > 63 || !is_dns_label(name)) {
        return Err(format!("metadata.namespace: {namespace:?} must be at most 63 lower-case letters, digits and '-'"));
    }
    for (key, value) in metadata.labels.iter().flatten() {
        if !is_label_key(key) || !is_label_value(value) {
            return Err(format!("metadata.labels: {key:?}: {value:?} is not a valid label"));
        }
    }
    match metadata.annotations.iter().flatten().find(|(key, _)| !is_label_key(&key.to_lowercase())) {
        Some((key, _)) => Err(format!("metadata.annotations: {key:?} is not a valid key")),
        None => Ok(()),
    }
}

pub fn is_label_key(key: &str) -> bool {
    let (prefix, name) = key.split_once('/').map_or((None, key), |(prefix, name)| (Some(prefix), name));
    prefix.is_none_or(is_subdomain) && !name.is_empty() && is_label_value(name)
}

pub fn is_label_value(value: &str) -> bool {
    value.is_empty() || value.len() <= 63 && is_word(value, &['-', '_', '.'])
}

fn is_subdomain(name: &str) -> bool {
    name.len() <= 253 && name.split('.').all(is_dns_label)
}

pub(crate) fn is_dns_label(name: &str) -> bool {
    is_word(name, &['-']) && !name.contains(|c: char| c.is_ascii_uppercase())
}

/// Letters and digits, with `inner` allowed between them.
fn is_word(text: &str, inner: &[char]) -> bool {
    !text.is_empty()
        && text.trim_matches(inner) == text
        && text.chars().all(|c| c.is_ascii_alphanumeric() || inner.contains(&c))
}
