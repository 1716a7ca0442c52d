//! One limit of the policy, together with the chart value that sets it.

/// A limit, and the words that tell an administrator where it is set.
#[derive(Clone, Debug, PartialEq)]
pub struct Limit<T> {
    pub value: T,
    pub source: String,
}
