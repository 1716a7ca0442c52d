//! From a manifest to the transports and pods that `dev` should have. All that can be wrong with an edit is
//! found here, before anything has changed.

use std::collections::BTreeMap;

use anyhow::{Context, bail, ensure};
use kube::ResourceExt;
use kube::api::ObjectMeta;
use laneway_crds::{Config, Role, SelectorOperator, Transport, metadata};

use crate::validate;

const POD_INDEX_LABEL: &str = "apps.kubernetes.io/pod-index";
const MAX_PODS: u64 = 4096;

/// Each node is a process.
pub const MAX_NODES: u16 = 128;

type Labels = BTreeMap<String, String>;

pub struct Plan {
    /// Each with its namespace.
    pub(super) transports: Vec<Transport>,
    /// In the order of the roles.
    pub(super) pods: Vec<PodPlan>,
    /// Of all the transports.
    roles: Vec<Role>,
}

#[derive(Debug, PartialEq)]
pub struct PodPlan {
    /// ROLE-INDEX. Transports that have a role's name in common share its pods.
    pub name: String,
    pub namespace: String,
    pub labels: Labels,
}

impl Plan {
    pub fn parse(manifest: &[u8], nodes: Option<u16>) -> anyhow::Result<Self> {
        let declared = validate::parse(manifest)?;
        ensure!(!declared.is_empty(), "it has no Transport");
        let count: u64 =
            declared.iter().flat_map(|(_, config)| &config.roles).map(|role| u64::from(replicas(role))).sum();
        ensure!(count <= MAX_PODS, "it has {count} pods, and `laneway dev` runs at most {MAX_PODS}: lower replicas");

        let mut plan = Self { transports: Vec::new(), pods: Vec::new(), roles: Vec::new() };
        for (transport, config) in &declared {
            plan.add(transport, config).with_context(|| format!("Transport {:?}", transport.name_any()))?;
        }
        for (transport, config) in &declared {
            plan.check_roles(config).with_context(|| format!("Transport {:?}", transport.name_any()))?;
        }
        let pods = plan.pods.len();
        ensure!(
            nodes.is_some() || pods <= MAX_NODES.into(),
            "{pods} pods are too many for an agent each: give --nodes"
        );
        Ok(plan)
    }

    /// The pod and the local rank of each process of a role, in order of rank, as the first transport with it declares.
    pub fn processes(&self, name: &str) -> anyhow::Result<Vec<(String, u32)>> {
        let role = self.roles.iter().find(|role| role.name == name).with_context(|| {
            format!("there is no role {name:?}, only {:?}", Vec::from_iter(self.roles.iter().map(|role| &role.name)))
        })?;
        let of_pod = |index| (0..role.processes_per_pod).map(move |local_rank| (pod_name(role, index), local_rank));
        Ok((0..replicas(role)).flat_map(of_pod).collect())
    }

    fn add(&mut self, transport: &Transport, config: &Config) -> anyhow::Result<()> {
        let namespace = transport.namespace().unwrap_or_else(|| "default".into());
        // Only what a person writes: a manifest saved from a cluster also has that cluster's versions and owners.
        let ObjectMeta { name, labels, annotations, .. } = transport.metadata.clone();
        let metadata =
            ObjectMeta { name, labels, annotations, namespace: Some(namespace.clone()), ..Default::default() };
        self.transports.push(Transport { metadata, spec: transport.spec.clone(), status: None });

        self.roles.extend(config.roles.iter().cloned());
        for role in &config.roles {
            for index in 0..replicas(role) {
                let name = pod_name(role, index);
                let mut labels = labels_for(role, index)?;
                // All are of one group.
                for key in &config.group_by {
                    labels.entry(key.clone()).or_insert_with(|| "0".into());
                }
                match self.pods.iter_mut().find(|pod| pod.name == name) {
                    Some(pod) if pod.namespace == namespace => pod.labels.extend(labels),
                    Some(_) => {
                        bail!("role {} is also in another namespace, and pods are named by role: rename one", role.name)
                    }
                    None => self.pods.push(PodPlan { name, namespace: namespace.clone(), labels }),
                }
            }
        }
        Ok(())
    }

    /// Checks that each pod would be given the role that it is named for.
    fn check_roles(&self, config: &Config) -> anyhow::Result<()> {
        for role in &config.roles {
            let names: Vec<_> = (0..replicas(role)).map(|index| pod_name(role, index)).collect();
            for pod in self.pods.iter().filter(|pod| names.contains(&pod.name)) {
                let name = Some(pod.name.clone());
                let labels = Some(pod.labels.clone());
                metadata::check(&ObjectMeta { name, labels, ..Default::default() }).map_err(anyhow::Error::msg)?;
                ensure!(role.matches(&pod.labels), "found no labels for pod {} that match {}", pod.name, role.selector);
                if let Some(first) = config.roles.iter().find(|other| other.matches(&pod.labels)) {
                    let pod = &pod.name;
                    let first = &first.name;
                    ensure!(*first == role.name, "pod {pod} would take role {first}: make their selectors differ");
                }
            }
        }
        Ok(())
    }
}

fn replicas(role: &Role) -> u32 {
    role.replicas.unwrap_or(1)
}

fn pod_name(role: &Role, index: u32) -> String {
    format!("{}-{index}", role.name)
}

fn labels_for(role: &Role, index: u32) -> anyhow::Result<Labels> {
    let mut labels = role.selector.match_labels.clone();
    labels.entry(POD_INDEX_LABEL.into()).or_insert_with(|| index.to_string());

    let mut terms: Vec<_> = role.index_labels.iter().collect();
    terms.sort_by_key(|term| std::cmp::Reverse(term.stride));
    let mut rest = index;
    for term in &terms {
        labels.insert(term.label.clone(), (rest / term.stride.max(1)).to_string());
        rest %= term.stride.max(1);
    }
    ensure!(
        terms.is_empty() || rest == 0,
        "role {}: its indexLabels cannot add up to {index}; one needs stride 1",
        role.name
    );

    let requirements = &role.selector.match_expressions;
    for needed in requirements.iter().filter(|r| matches!(r.operator, SelectorOperator::In | SelectorOperator::Exists))
    {
        let allowed = |value: &&String| {
            requirements.iter().filter(|other| other.key == needed.key).all(|other| match other.operator {
                SelectorOperator::In => other.values.contains(value),
                _ => !other.values.contains(value),
            })
        };
        if let Some(value) = needed.values.iter().chain([&role.name]).find(allowed) {
            labels.entry(needed.key.clone()).or_insert_with(|| value.clone());
        }
    }
    Ok(labels)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(roles: &str) -> anyhow::Result<Plan> {
        let head = "apiVersion: laneway.dev/v1alpha1\nkind: Transport\nmetadata: {name: t}";
        Plan::parse(format!("{head}\nspec: {{roles: [{roles}]}}").as_bytes(), None)
    }

    #[test]
    fn index_labels_add_up_to_the_pod_index() {
        let role = "{name: w, replicas: 8, selector: {}, indexLabels: [{label: worker}, {label: group, stride: 3}]}";
        let last = plan(role).unwrap().pods.pop().unwrap();
        assert_eq!(last.name, "w-7");
        assert_eq!([&last.labels["group"], &last.labels["worker"], &last.labels[POD_INDEX_LABEL]], ["2", "1", "7"]);
    }

    #[test]
    fn a_role_without_replicas_gets_one_pod_that_meets_its_expressions() {
        let expressions = "{key: a, operator: In, values: [x, z]}, {key: a, operator: NotIn, values: [x]}, \
                           {key: b, operator: Exists}, {key: c, operator: DoesNotExist}";
        let pods = plan(&format!("{{name: w, selector: {{matchExpressions: [{expressions}]}}}}")).unwrap().pods;
        assert_eq!(pods.len(), 1);
        assert_eq!(pods[0].labels["a"], "z");
        assert!(pods[0].labels.contains_key("b") && !pods[0].labels.contains_key("c"));
    }

    #[test]
    fn pods_that_could_not_take_their_role_are_refused() {
        let refusal = |roles| format!("{:#}", plan(roles).err().unwrap());
        let shadowed =
            "{name: a, selector: {matchLabels: {x: one}}}, {name: b, selector: {matchLabels: {x: one, z: two}}}";
        assert!(refusal(shadowed).contains("pod b-0 would take role a"));
        assert!(refusal("{name: a, replicas: 1000, selector: {}}").contains("--nodes"));
    }
}
