//! iperf3, and UCX's and perftest's own benchmarks. Their servers listen in a namespace or guest that is ours.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};
use laneway_tests::{Outcome, command, wait};

use super::Run;

const UCX_PORT: u16 = 13337;
const PERFTEST_PORT: u16 = 18515;
const IPERF_PORT: u16 = 5201;

pub const MIB: usize = 1 << 20;
pub const UCX_TCP: &str = "UCX_TLS=tcp UCX_NET_DEVICES=lo";
pub const UCX_TUNED_TCP: &str = "UCX_TLS=tcp UCX_NET_DEVICES=lo UCX_TCP_TX_SEG_SIZE=256K UCX_TCP_RX_SEG_SIZE=256K";

/// Runs a server and its client, and gives the client's output. `line` may begin with variables.
async fn pair(line: &str, port: u16, [server, client]: [&str; 2]) -> anyhow::Result<String> {
    let run = |more: &str| {
        let mut env = command("env");
        env.args(line.split(' ').chain(more.split_whitespace()));
        env
    };
    let mut server = run(server).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    wait::until(&format!("`{line}` to listen"), async || {
        let tables = ["tcp", "tcp6"]
            .map(|it| std::fs::read_to_string(format!("/proc/thread-self/net/{it}")).unwrap_or_default());
        let listens = |row: &str| row.contains(&format!(":{port:04X} ")) && row.split_whitespace().nth(3) == Some("0A");
        ensure!(tables.concat().lines().any(listens), "it does not");
        Ok(())
    })
    .await;
    let output = Outcome::within(Duration::from_mins(10), &mut run(client)).await.success();
    wait::done("the peer's server to end", server.wait()).await?;
    Ok(output)
}

/// Older ones are several times slower over TCP, which would flatter Laneway.
async fn ucx_version() -> anyhow::Result<String> {
    let output = Outcome::of(command("ucx_info").arg("-v")).await.success();
    let version = output.lines().find_map(|line| line.strip_prefix("# Library version: ")).unwrap_or("of no version");
    let numbers: Vec<u32> = version.split('.').map_while(|part| part.parse().ok()).collect();
    ensure!(numbers >= vec![1, 22], "UCX {version} is on PATH, and the comparisons need 1.22 or later");
    Ok(version.into())
}

/// Messages a second, times `scale`.
pub async fn ucx(variables: &str, flags: &str, scale: f64) -> Run {
    let (version, line) = (ucx_version().await?, format!("{variables} ucx_perftest"));
    let output = pair(&line, UCX_PORT, ["-c 0", &format!("127.0.0.1 -c 1 -f -v {flags}")]).await?;
    let rate = output.lines().rev().find_map(|row| row.rsplit_once(',')?.1.trim().parse::<f64>().ok());
    Ok((
        rate.with_context(|| format!("ucx_perftest printed {output}"))? * scale,
        format!("UCX {version}, pinned: {line} {flags}"),
    ))
}

/// Bytes a second.
pub async fn perftest(line: &str) -> Run {
    let output = pair(line, PERFTEST_PORT, ["", "127.0.0.1"]).await?;
    let mebibytes = output.lines().rev().find_map(|row| row.split_whitespace().nth(3)?.parse::<f64>().ok());
    Ok((mebibytes.with_context(|| format!("`{line}` printed {output}"))? * f64::from(1 << 20), line.into()))
}

/// Bytes a second, with 32 operations of 1 MiB in flight.
pub async fn ucx_bulk(variables: &str, test: &str) -> Run {
    ucx(variables, &format!("-t {test} -s {MIB} -O 32 -n 1000 -w 100"), MIB as f64).await
}

/// Bytes a second.
pub async fn iperf(flags: &str) -> Run {
    let client = format!("--client 127.0.0.1 --affinity 0,1 --bytes 2G --json {flags}");
    let output = pair("iperf3", IPERF_PORT, ["--server --one-off --bind 127.0.0.1", &client]).await?;
    let bits = serde_json::from_str::<serde_json::Value>(&output)?["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok((bits.with_context(|| format!("iperf3 printed {output}"))? / 8.0, format!("iperf3 {client}")))
}
