//! Lists what a build offers its users, one fact a line. A later release may only add lines.
//!
//! tests/golden has each release's lists. `make test-compat` takes them from the release itself, and `make test` looks
//! for each of their lines in today's.

mod commands;
mod endpoints;
mod schemas;

use std::collections::BTreeSet;

use crate::builds::Build;

#[derive(Clone, Copy, Debug)]
pub enum Surface {
    /// Subcommands, arguments, flags and environment variables.
    Commands,
    /// The daemons' HTTP routes, metrics and labels.
    Endpoints,
    Crds,
    Chart,
}

impl Surface {
    pub const ALL: [Self; 4] = [Self::Commands, Self::Endpoints, Self::Crds, Self::Chart];

    /// The name of its golden file.
    pub fn file(self) -> String {
        format!("{self:?}.txt").to_lowercase()
    }

    pub async fn of(self, build: &Build) -> BTreeSet<String> {
        let lines = match self {
            Self::Commands => commands::list(build).await,
            Self::Endpoints => endpoints::list(build).await,
            Self::Crds => schemas::list_crds(build),
            Self::Chart => schemas::list_chart_values(build),
        };
        lines.into_iter().collect()
    }
}
