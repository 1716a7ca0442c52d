//! The health of every lane set at a glance: one grid for each pair of roles, so that a bad member shows as a line.

use std::collections::{BTreeMap, BTreeSet};

use laneway_crds::LaneState;

use crate::lanes::Lane;

/// Beyond these, neighbouring members share a row or a column, which shows the worst of them.
const MAX_ROWS: usize = 32;
const MAX_COLUMNS: usize = 48;
const LEGEND: &str = ". every lane Ready   ~ Connecting   ! some broken   X none Ready   ? agent silent";

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Health {
    Ready,
    Connecting,
    Degraded,
    Down,
    Unknown,
}

impl Health {
    fn of(set: &[Lane]) -> Self {
        match set.iter().map(|lane| lane.state).fold(LaneState::Ready, LaneState::worse) {
            LaneState::Ready => Self::Ready,
            LaneState::Connecting if set.iter().all(|lane| lane.last_error.is_none()) => Self::Connecting,
            LaneState::Unknown => Self::Unknown,
            _ if set.iter().any(|lane| lane.state == LaneState::Ready) => Self::Degraded,
            _ => Self::Down,
        }
    }
}

/// By the ranks of ends a and b.
type Grid = BTreeMap<[u32; 2], Health>;

/// The lanes of a set must be next to each other.
pub fn draw(lanes: &[Lane]) -> String {
    let mut grids = BTreeMap::<[&str; 2], Grid>::new();
    for set in lanes.chunk_by(|one, other| one.lane_set == other.lane_set) {
        let ends = set[0].ends.each_ref();
        // Groups share the grid, which shows the worst of them.
        let grid = grids.entry(ends.map(|end| end.role.as_str())).or_default();
        let worst = grid.entry(ends.map(|end| end.rank)).or_insert(Health::Ready);
        *worst = Health::of(set).max(*worst);
    }
    grids.iter().map(|(roles, grid)| draw_grid(*roles, grid)).chain([LEGEND.into()]).collect()
}

fn draw_grid([caller, callee]: [&str; 2], grid: &Grid) -> String {
    let [rows, columns] =
        [0, 1].map(|end| Vec::from_iter(grid.keys().map(|ranks| ranks[end]).collect::<BTreeSet<_>>()));
    let span = |ranks: &[u32]| match ranks {
        [first, .., last] => format!("{first}..{last}"),
        _ => ranks[0].to_string(),
    };
    let rows: Vec<_> =
        rows.chunks(rows.len().div_ceil(MAX_ROWS)).map(|ranks| (format!("{caller}-{}", span(ranks)), ranks)).collect();
    let width = rows.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    let step = columns.len().div_ceil(MAX_COLUMNS);
    let each = if step > 1 { format!(", {step} to a column") } else { String::new() };

    let mut text = format!("{:width$}  {callee}-{}{each}\n", "", span(&columns));
    for (label, callers) in rows {
        let mark = |callees: &[u32]| {
            let cells = callers.iter().flat_map(|a| callees.iter().filter_map(|b| grid.get(&[*a, *b])));
            cells.max().map_or("  ", |worst| [" .", " ~", " !", " X", " ?"][*worst as usize])
        };
        text += format!("{label:width$} {}", columns.chunks(step).map(mark).collect::<String>()).trim_end();
        text.push('\n');
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_job_fits_a_screen_and_still_shows_its_one_bad_lane_set() {
        let mut grid: Grid = (0..640).flat_map(|a| (0..3).map(move |b| ([a, b], Health::Ready))).collect();
        grid.insert([45, 1], Health::Down);
        let text = draw_grid(["trainer", "ps"], &grid);
        assert_eq!(text.lines().count(), MAX_ROWS + 1);
        assert_eq!(Vec::from_iter(text.lines().filter(|line| line.contains('X'))), ["trainer-40..59    . X ."]);
    }
}
