//! Which providers the nodes of a job can use under given fabric settings, and what to tell a user when none.

use std::collections::{BTreeMap, BTreeSet};

use laneway_crds::{Fabric, FabricNode, GidKind, Provider, select};

use super::{Job, Observed};

/// The most ports whose troubles one message lists.
const PORTS_SHOWN: usize = 3;

pub(super) struct Nodes<'a> {
    observed: &'a Observed,
    fabric: &'a Fabric,
    /// Each node that has members; `None` until its agent has reported.
    offers: BTreeMap<&'a str, Option<Offer>>,
}

/// What one node can carry lanes on.
struct Offer {
    rdma: BTreeSet<GidKind>,
    tcp: bool,
}

impl Offer {
    fn of(node: &FabricNode, fabric: &Fabric) -> Option<Self> {
        let status = node.status.as_ref()?;
        let verdicts = select::ports(&status.ports, &node.spec, fabric);
        let rdma = verdicts.iter().filter_map(|verdict| Some(verdict.choice?.kind)).collect();
        Some(Self { rdma, tcp: status.tcp_address.is_some() })
    }

    fn shared(&self, other: &Self, same_node: bool, fabric: &Fabric) -> Option<Provider> {
        fabric.providers.iter().copied().find(|provider| match provider {
            Provider::Verbs => !self.rdma.is_disjoint(&other.rdma),
            Provider::Tcp => self.tcp && other.tcp,
            Provider::Local => same_node,
        })
    }

    fn is_usable(&self, fabric: &Fabric) -> bool {
        self.shared(self, true, fabric).is_some()
    }
}

impl<'a> Nodes<'a> {
    pub fn judge(observed: &'a Observed, job: &'a Job, fabric: &'a Fabric) -> Self {
        let mut offers = BTreeMap::new();
        for (_, member) in job.present() {
            let node = member.spec.node.as_str();
            offers.entry(node).or_insert_with(|| Offer::of(observed.nodes.get(node)?, fabric));
        }
        Self { observed, fabric, offers }
    }

    fn offer(&self, node: &str) -> Option<&Offer> {
        self.offers.get(node)?.as_ref()
    }

    /// The first listed provider that both nodes can use. A node that has not reported gets none, rather than
    /// a fallback that would last for the whole epoch.
    pub fn provider(&self, a: &str, b: &str) -> Option<Provider> {
        self.offer(a)?.shared(self.offer(b)?, a == b, self.fabric)
    }

    pub fn is_usable(&self, node: &str) -> bool {
        self.provider(node, node).is_some()
    }

    pub fn is_lost(&self, node: &str) -> bool {
        self.observed.lost.contains(node)
    }

    /// The nodes that have reported, and can use none of the listed providers.
    pub fn stranded(&self) -> impl Iterator<Item = &'a str> {
        self.offers.keys().copied().filter(|node| self.offer(node).is_some() && !self.is_usable(node))
    }

    pub fn lost(&self) -> impl Iterator<Item = &'a str> {
        self.offers.keys().copied().filter(|node| self.is_lost(node))
    }

    /// A node of the cluster, if none at all can use a listed provider.
    pub fn hopeless(&self) -> Option<&'a str> {
        let usable = |node| Offer::of(node, self.fabric).is_none_or(|offer| offer.is_usable(self.fabric));
        self.observed.nodes.keys().next().filter(|_| !self.observed.nodes.values().any(usable)).map(String::as_str)
    }

    /// Why a node can use none of the listed providers, and what to do.
    pub fn explain(&self, node: &str) -> String {
        let causes: Vec<_> =
            self.fabric.providers.iter().filter_map(|provider| self.obstacle(node, *provider)).collect();
        let mut message = format!("node {node} {}", causes.join("; it "));
        if !self.fabric.providers.contains(&Provider::Tcp) {
            message += ". To run without RDMA, add Tcp to spec.fabric.providers";
        }
        message
    }

    /// Why two nodes share no listed provider.
    pub fn explain_pair(&self, a: &str, b: &str) -> String {
        if let Some(node) = [a, b].into_iter().find(|node| self.offer(node).is_none()) {
            return format!("node {node} has not reported its ports: check that laneway-agent runs there");
        }
        let causes: Vec<_> =
            self.fabric.providers.iter().map(|provider| self.explain_provider(a, b, *provider)).collect();
        causes.join("; ")
    }

    /// Why two nodes do not use this provider.
    pub fn explain_provider(&self, a: &str, b: &str, provider: Provider) -> String {
        if provider == Provider::Local && a != b {
            return format!("Local is for members on one node, and these are on {a} and {b}");
        }
        let obstacle =
            [a, b].into_iter().find_map(|node| Some(format!("node {node} {}", self.obstacle(node, provider)?)));
        obstacle.unwrap_or_else(|| match self.provider(a, b) {
            Some(best) if best == provider => format!("nodes {a} and {b} can use {provider} now"),
            _ => {
                format!("nodes {a} and {b} have no kind of RDMA in common: see kubectl get fabricnode {a} {b} -o yaml")
            }
        })
    }

    fn obstacle(&self, name: &str, provider: Provider) -> Option<String> {
        let Some((node, status)) = self.observed.nodes.get(name).and_then(|node| Some((node, node.status.as_ref()?)))
        else {
            return Some(format!("has not reported whether it can use {provider}"));
        };
        let cause = match provider {
            Provider::Local => return None,
            Provider::Tcp if status.tcp_address.is_some() => return None,
            Provider::Tcp => "its agent has no address; give it --tcp-address or NODE_IP".to_owned(),
            Provider::Verbs if status.ports.is_empty() => {
                "it has no RDMA device; load the device's driver, or run the pods on nodes that have one".to_owned()
            }
            Provider::Verbs => {
                let verdicts = select::ports(&status.ports, &node.spec, self.fabric);
                if verdicts.iter().any(|verdict| verdict.choice.is_some()) {
                    return None;
                }
                let shown = verdicts.iter().take(PORTS_SHOWN).map(|v| format!("{}/{}: {}", v.device, v.port, v.reason));
                let shown = shown.collect::<Vec<_>>().join("; ");
                format!("no port is usable ({shown}); repair one, or change spec.fabric to fit")
            }
        };
        Some(format!("cannot use {provider}: {cause}"))
    }
}
