//! `laneway restart`: asks the operator to raise the epoch of a transport.

use laneway_crds::{RESTART_ANNOTATION, Transport};

use crate::{cluster, output};

#[derive(clap::Args)]
pub struct Args {
    /// The transport
    #[arg(value_parser = cluster::name)]
    transport: String,
    #[command(flatten)]
    flags: cluster::Flags,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let cluster = args.flags.connect().await?;
    cluster.transport(&args.transport).await?;
    cluster.merge(&cluster.api::<Transport>(), &args.transport, cluster::request(RESTART_ANNOTATION, "")).await?;
    output::print(format_args!("transport {}: restart requested", args.transport))
}
