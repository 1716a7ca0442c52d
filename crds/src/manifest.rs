//! Reads Transports from manifests as kubectl would, and writes YAML. No other module touches the YAML library.

mod bounds;

use kube::Resource;
use serde::{Deserialize, Serialize, de::DeserializeSeed};
use serde_json::Value;

pub use self::bounds::MAX_BYTES;
use self::bounds::{MAX_DEPTH, MAX_EXPANDED, SizeCheck};
use crate::{
    Invalid, Transport,
    metadata::is_dns_label,
    schema::{self, MAX_TRANSPORT_NAME, unknown_field},
};

const TOP_FIELDS: [&str; 5] = ["apiVersion", "kind", "metadata", "spec", "status"];
const METADATA_FIELDS: [&str; 15] = [
    "name",
    "namespace",
    "labels",
    "annotations",
    "creationTimestamp",
    "deletionGracePeriodSeconds",
    "deletionTimestamp",
    "finalizers",
    "generateName",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "selfLink",
    "uid",
];

/// Why a manifest could not be read or written. Documents are counted from 1.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("not text: a manifest is YAML or JSON, in UTF-8 or UTF-16")]
    Encoding,
    #[error("over {} MiB: is it a manifest?", MAX_BYTES >> 20)]
    TooLarge,
    #[error("it nests more than {MAX_DEPTH} levels deep: is it a manifest?")]
    TooDeep,
    #[error("document {document} is not valid YAML or JSON: {problem}")]
    Syntax { document: usize, problem: String },
    #[error("document {document} is not a Kubernetes object: it needs apiVersion and kind{hint}")]
    NotAnObject { document: usize, hint: String },
    #[error("Transport {name:?} (document {document}): {invalid}")]
    Invalid { document: usize, name: String, invalid: Invalid },
    #[error("cannot write YAML: {0}")]
    Write(String),
}

/// The Transports in a manifest, without their status. Other kinds and empty documents are skipped.
///
/// Each has the fields, types and limits of the schema; [`crate::resolve`] makes the remaining checks.
pub fn transports(bytes: &[u8]) -> Result<Vec<Transport>, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error::TooLarge);
    }
    let mut found = Vec::new();
    for (index, value) in documents(&decode(bytes).ok_or(Error::Encoding)?)?.into_iter().enumerate() {
        collect(value, index + 1, &mut found)?;
    }
    Ok(found)
}

/// One YAML document.
pub fn to_yaml<T: Serialize + ?Sized>(value: &T) -> Result<String, Error> {
    serde_yaml::to_string(value).map_err(|error| Error::Write(error.to_string()))
}

/// A byte-order mark tells UTF-16, which is what a PowerShell redirection writes.
fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| match bytes.as_chunks() {
        (units, []) => char::decode_utf16(units.iter().copied().map(unit)).map(Result::ok).collect(),
        _ => None,
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes),
        // Files joined by `cat` have a mark at the start of each.
        _ => Some(str::from_utf8(bytes).ok()?.replace('\u{feff}', "")),
    }
}

fn documents(text: &str) -> Result<Vec<Value>, Error> {
    // Several JSON objects in a row are not YAML, and kubectl takes them.
    if let Ok(values) = serde_json::Deserializer::from_str(text).into_iter().collect() {
        return Ok(values);
    }
    if bounds::has_runaway_brackets(text) {
        return Err(Error::TooDeep);
    }
    let read = |document| {
        let mut value = serde_yaml::Value::deserialize(document)?;
        merge(&mut value)?;
        serde_json::to_value(value).map_err(serde::de::Error::custom)
    };
    let syntax =
        |index: usize, error: serde_yaml::Error| Error::Syntax { document: index + 1, problem: error.to_string() };
    let mut left = MAX_EXPANDED;
    for (index, document) in serde_yaml::Deserializer::from_str(text).enumerate() {
        SizeCheck { left: &mut left, depth: 0 }.deserialize(document).map_err(|error| syntax(index, error))?;
    }
    serde_yaml::Deserializer::from_str(text).enumerate().map(|(i, doc)| read(doc).map_err(|e| syntax(i, e))).collect()
}

/// Applies `<<` keys innermost first: the library's own pass misses a merge of a map that itself merges.
fn merge(value: &mut serde_yaml::Value) -> Result<(), serde_yaml::Error> {
    match value {
        serde_yaml::Value::Sequence(items) => items.iter_mut().try_for_each(merge),
        serde_yaml::Value::Mapping(fields) => {
            fields.values_mut().try_for_each(merge)?;
            if fields.contains_key("<<") { value.apply_merge() } else { Ok(()) }
        }
        _ => Ok(()),
    }
}

fn collect(mut value: Value, document: usize, found: &mut Vec<Transport>) -> Result<(), Error> {
    if value.is_null() {
        return Ok(());
    }
    let (Some(version), Some(kind)) = (value["apiVersion"].as_str(), value["kind"].as_str()) else {
        let fields = value.as_object().into_iter().flat_map(|fields| fields.keys());
        let unknown = fields.filter(|field| !TOP_FIELDS.contains(&field.as_str()));
        let mut advice = unknown.map(|field| unknown_field("", field, &TOP_FIELDS).to_string());
        let hint = advice.find(|advice| advice.ends_with('?')).map(|advice| format!(" ({advice})")).unwrap_or_default();
        return Err(Error::NotAnObject { document, hint });
    };
    if kind.ends_with("List") && value["items"].is_array() {
        let items = value["items"].as_array_mut().map(std::mem::take).unwrap_or_default();
        return items.into_iter().try_for_each(|item| collect(item, document, found));
    }
    let group = version.split('/').next().unwrap_or_default();
    // A typo in the kind or the group is refused, since skipping it would pass a file that kubectl refuses.
    let ours = if group == Transport::group(&()) {
        !["TransportMember", "LaneSet", "LaneSummary", "FabricNode"].contains(&kind)
    } else {
        kind == "Transport" && (group.starts_with("laneway") || !group.contains('.'))
    };
    if ours {
        let name = value["metadata"]["name"].as_str().unwrap_or_default().to_owned();
        found.push(transport(value).map_err(|invalid| Error::Invalid { document, name, invalid })?);
    }
    Ok(())
}

fn transport(mut value: Value) -> Result<Transport, Invalid> {
    normalise(&mut value);
    for (field, wanted) in [("apiVersion", Transport::api_version(&())), ("kind", Transport::kind(&()))] {
        if value[field] != *wanted {
            return Err(Invalid::new(field, format!("{} must be {wanted}", value[field])));
        }
    }
    for (prefix, object, known) in [("", &value, &TOP_FIELDS[..]), ("metadata.", &value["metadata"], &METADATA_FIELDS)]
    {
        let mut fields = object.as_object().into_iter().flat_map(|fields| fields.keys());
        if let Some(field) = fields.find(|field| !known.contains(&field.as_str())) {
            return Err(unknown_field(prefix, field, known));
        }
    }
    check_name(&value["metadata"]["name"])?;
    schema::check_spec(value.get("spec").ok_or_else(|| Invalid::new("spec", "is required"))?)?;
    let unreadable = |field: &'static str| move |error: serde_json::Error| Invalid::new(field, error.to_string());
    Ok(Transport {
        metadata: Deserialize::deserialize(&value["metadata"]).map_err(unreadable("metadata"))?,
        spec: Deserialize::deserialize(&value["spec"]).map_err(unreadable("spec"))?,
        status: None,
    })
}

fn check_name(name: &Value) -> Result<(), Invalid> {
    let problem = match name.as_str() {
        None if name.is_null() => "is required".to_owned(),
        Some(name) if name.len() > MAX_TRANSPORT_NAME => format!("must be at most {MAX_TRANSPORT_NAME} characters"),
        Some(name) if name.split('.').all(is_dns_label) => return Ok(()),
        _ => format!("{name} must be a string of lower-case letters and digits, with dashes or dots only between them"),
    };
    Err(Invalid::new("metadata.name", problem))
}

/// As on the way to the API server, a null field is absent and `2.0` is a whole number.
fn normalise(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|_, field| !field.is_null());
            for field in fields.values_mut() {
                normalise(field);
            }
        }
        Value::Array(items) => {
            for item in items {
                normalise(item);
            }
        }
        Value::Number(number) if number.is_f64() => {
            if let Some(whole) = number.as_f64().and_then(|float| float.to_string().parse::<i64>().ok()) {
                *value = whole.into();
            }
        }
        _ => {}
    }
}
