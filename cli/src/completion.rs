//! `laneway completion`: a shell's completion script, and the answers that kubectl asks of a plugin.

use clap::Command;
use clap_complete::Shell;

use crate::output;

/// kubectl completes a plugin's arguments by running a program of this name.
pub const KUBECTL_HELPER: &str = "kubectl_complete-laneway";

#[derive(clap::Args)]
pub struct Args {
    shell: Shell,
}

pub fn run(args: &Args, mut root: Command) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut root, "laneway", &mut script);
    output::print(String::from_utf8_lossy(&script))
}

/// Prints the commands or flags that the last of `words` could become.
pub fn for_kubectl(mut root: Command, words: &[String]) -> anyhow::Result<()> {
    root.build();
    let (partial, before) = words.split_last().map_or(("", words), |(last, before)| (last, before));
    let choices: Vec<String> = match before.first().and_then(|verb| root.find_subcommand(verb)) {
        None => root.get_subcommands().filter(|verb| !verb.is_hide_set()).map(|verb| verb.get_name().into()).collect(),
        Some(verb) => verb.get_arguments().filter_map(|flag| Some(format!("--{}", flag.get_long()?))).collect(),
    };
    choices.iter().filter(|choice| choice.starts_with(partial)).try_for_each(output::print)
}
