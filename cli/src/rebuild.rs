//! `laneway rebuild`: asks the operator to raise the generation of every lane of a transport.

use laneway_crds::REBUILD_ANNOTATION;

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
    args.flags.connect().await?.request(&args.transport, REBUILD_ANNOTATION).await?;
    output::print(format_args!("transport {}: rebuild requested", args.transport))
}
