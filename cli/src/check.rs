//! `laneway check`: tries every rail between the nodes, as a job would use it.
//!
//! Each node gets one unprivileged pod, which runs `member`. For each rail between two neighbours of the `plan`, a
//! `trial` makes a Transport with one lane that can use only those two ports. The pods wait for their Transports to
//! exist and answer in their logs, so they need no network and no credentials. A node is in one trial at a time.

mod cause;
mod counters;
mod manifests;
#[cfg(target_os = "linux")]
mod member;
mod messages;
mod owner;
mod plan;
mod pods;
mod results;
mod summary;
mod trial;

use std::time::Duration;

use anyhow::{anyhow, bail, ensure};
use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt, stream};
use indicatif::{ProgressBar, ProgressStyle};
use laneway_crds::{Fabric, Provider, manifest, resolve};
use serde_json::Value;
#[cfg(unix)]
use tokio::signal::unix::{SignalKind, signal};
#[cfg(windows)]
use tokio::signal::windows::{ctrl_c, ctrl_close};

use self::manifests::Settings;
#[cfg(target_os = "linux")]
pub use self::member::{Args as MemberArgs, run as run_member};
#[cfg(target_os = "linux")]
pub use self::messages::MEMBER_SUBCOMMAND;
use self::owner::Owner;
use self::plan::Plan;
use self::summary::Summary;
use crate::cluster::{self, Cluster, Flags};
use crate::flags::duration;
use crate::output::{self, Format};
use crate::scrape::MAX_CONCURRENT;

#[derive(clap::Args)]
pub struct Args {
    /// The nodes to try [default: those with an RDMA port, or a sample of them]
    #[arg(value_name = "NODE", value_parser = cluster::name)]
    nodes: Vec<String>,
    /// How many nodes a sample has
    #[arg(long, value_name = "N", default_value = "16", conflicts_with = "nodes")]
    #[arg(value_parser = clap::value_parser!(u16).range(2..=plan::MAX_NODES))]
    sample: u16,
    /// Try only host memory, and take no GPU
    #[arg(long)]
    no_gpu: bool,
    /// The resource by which a pod asks for GPUs
    #[arg(long, value_name = "NAME", default_value = "nvidia.com/gpu", conflicts_with = "no_gpu")]
    gpu_resource: String,
    /// Fail a rail that moves fewer Gbit/s than this
    #[arg(long, value_name = "GBITS", value_parser = gigabits)]
    min_bandwidth: Option<f64>,
    /// A Transport's spec.fabric to try, such as '{"trafficClass": 106}'
    #[arg(long, value_name = "JSON", value_parser = fabric)]
    fabric: Option<Fabric>,
    /// The pods' image [default: that of each node's agent]
    #[arg(long)]
    image: Option<String>,
    /// Fields to merge into each pod, such as '{"spec": {"runtimeClassName": "nvidia"}}'; its container is "check"
    #[arg(long, value_name = "JSON", value_parser = manifests::overrides)]
    overrides: Option<Value>,
    /// How long each figure is measured
    #[arg(long, value_name = "TIME", default_value = "500ms", value_parser = duration)]
    duration: Duration,
    /// How long a lane may take to come up, or a transfer to end
    #[arg(long, value_name = "TIME", default_value = "20s", value_parser = duration)]
    timeout: Duration,
    /// Print JSON instead of text
    #[arg(short, long, value_name = "FORMAT")]
    output: Option<Format>,
    #[command(flatten)]
    flags: Flags,
}

fn gigabits(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate: &f64| rate.is_finite() && *rate > 0.0).ok_or("give a number above 0, such as 300")
}

fn fabric(text: &str) -> Result<Fabric, String> {
    let given: Value = serde_json::from_str(text).map_err(|error| format!("that is not JSON: {error}"))?;
    let transport = serde_json::json!({
        "apiVersion": "laneway.dev/v1alpha1",
        "kind": "Transport",
        "metadata": {"name": "check"},
        "spec": {"roles": [{"name": "check", "selector": {}}], "fabric": given},
    });
    let transports = manifest::transports(transport.to_string().as_bytes()).map_err(|error| error.to_string())?;
    let spec = &transports.first().ok_or("that is not a Transport's spec.fabric")?.spec;
    let fabric = resolve(spec).map_err(|error| error.to_string())?.fabric;
    if fabric.providers != [Provider::Verbs] {
        return Err("only Verbs has rails: leave out providers".into());
    }
    Ok(fabric)
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let cluster = args.flags.connect().await?;
    let settings = Settings {
        fabric: args.fabric.clone().unwrap_or_default(),
        gpu_resource: Some(args.gpu_resource.clone()).filter(|_| !args.no_gpu),
        image: args.image.clone(),
        overrides: args.overrides.clone(),
        duration: args.duration,
        timeout: args.timeout,
    };
    let plan = Plan::new(&cluster.nodes().await?, &args.nodes, args.sample.into(), &settings.fabric)?;

    // From here on a signal waits to be read, so nothing is made that is not also deleted.
    #[cfg(unix)]
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    #[cfg(windows)]
    let (mut interrupt, mut terminate) = (ctrl_c()?, ctrl_close()?);
    let owner = Owner::create(&cluster).await?;
    output::note(format_args!("Trying {} nodes, with job/{} in {}.", plan.nodes.len(), owner.name(), cluster.scope()));
    let summary = tokio::select! {
        summary = try_rails(&cluster, &owner, &plan, &settings, args.min_bandwidth) => summary,
        never = owner.extend_deadline() => match never {},
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
        _ = terminate.recv() => Err(anyhow!("terminated")),
    };
    let printed = summary.as_ref().map_or(Ok(()), |summary| match args.output {
        Some(Format::Json) => output::print(serde_json::to_string_pretty(summary)?),
        None => output::print(summary.text()),
    });
    let deleted = tokio::select! {
        deleted = owner.delete() => deleted,
        _ = interrupt.recv() => Err(anyhow!("interrupted")),
    };
    if let Err(error) = deleted {
        output::note(format_args!(
            "Not all has gone ({error:#}). Kubernetes deletes the rest with job/{}.",
            owner.name()
        ));
    }
    let summary = summary?;
    ensure!(summary.healthy, "the check found {} problem(s)", summary.problems.len());
    printed
}

async fn try_rails(
    cluster: &Cluster,
    owner: &Owner<'_>,
    plan: &Plan,
    settings: &Settings,
    min_bandwidth: Option<f64>,
) -> anyhow::Result<Summary> {
    let manifests = manifests::Manifests { owner: owner.reference(), plan, settings };
    let pods = stream::iter(0..plan.nodes.len()).map(|node| pods::start(cluster, &manifests, node));
    let pods: Vec<_> = pods.buffered(MAX_CONCURRENT).try_collect().await?;
    if let Some(why) = pods.iter().map(|pod| pod.as_ref().err()).collect::<Option<Vec<_>>>() {
        bail!("no pod has started; on node {}: {}", plan.nodes[0].name, output::plain(why[0]));
    }
    let (before, _) = counters::read(cluster, plan).await?;

    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}")?;
    let bar = ProgressBar::new(plan.pairs.iter().map(|pair| pair.rails as u64).sum()).with_style(style);
    let mut trials = Vec::new();
    for round in plan.rounds() {
        let pairs = round.into_iter().map(async |pair| {
            let mut trials = Vec::new();
            for rail in 0..pair.rails {
                trials.push(trial::run(cluster, &manifests, &pods, pair, rail).await?);
                bar.inc(1);
            }
            anyhow::Ok(trials)
        });
        trials.extend(try_join_all(pairs).await?.into_iter().flatten());
    }
    bar.finish_and_clear();

    let (after, unread) = counters::read(cluster, plan).await?;
    let ports_now = plan::ports_of(&cluster.nodes().await?, &settings.fabric);
    let mut summary = Summary::new(plan, &pods, &trials, &ports_now, min_bandwidth);
    summary.warnings.extend(counters::risen(&before, &after));
    summary.skipped.extend(unread);
    Ok(summary)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fabric_that_no_transport_could_have_is_refused_with_the_cause() {
        assert_eq!(fabric(r#"{"trafficClass": 106}"#).unwrap().traffic_class, 106);
        for (text, words) in [
            ("{", "not JSON"),
            (r#"{"trafficclass": 106}"#, "did you mean trafficClass"),
            (r#"{"devices": {"subnets": ["rail"]}}"#, "must be a subnet"),
            (r#"{"providers": ["Tcp"]}"#, "only Verbs"),
        ] {
            let error = fabric(text).unwrap_err();
            assert!(error.contains(words), "{text}: {error}");
        }
    }
}
