//! Laneway beside its peers. Each comparison runs the two in turn, so that whatever else the machine does falls on both.

pub mod chart;
pub mod counted;
pub mod growth;
pub mod grpc;
pub mod guest;
pub mod idle_peers;
mod job;
pub mod nixl;
mod peers;
pub mod python;
pub mod ring;
mod rows;
pub mod staged;
pub mod store;
pub mod streams;
pub mod weights;

use crate::report::Row;

const ROUNDS: usize = 7;

#[derive(Clone, Copy)]
enum Unit {
    /// Of seconds.
    Microseconds,
    Milliseconds,
    MillionsASecond,
    /// Of bytes a second.
    Gigabytes,
    Megabytes,
    ThousandsASecond,
}

#[derive(Clone, Copy)]
enum Target {
    /// For the median of the rounds' ratios.
    AtLeast(f64),
    AtMost(f64),
    /// Ours may take this many microseconds longer.
    Plus(f64),
}

struct Comparison<'a> {
    what: &'a str,
    against: &'a str,
    unit: Unit,
    target: Target,
}

/// One run's result, and the command or settings that gave it.
type Run = anyhow::Result<(f64, String)>;

/// One side's result in each round, and its settings.
#[derive(Clone, Default)]
struct Side {
    samples: Vec<f64>,
    settings: String,
}

/// Runs so many sides in turn.
async fn in_turn(rounds: usize, sides: usize, mut run: impl AsyncFnMut(usize) -> Run) -> anyhow::Result<Vec<Side>> {
    let mut sides = vec![Side::default(); sides];
    for _ in 0..rounds {
        for (index, side) in sides.iter_mut().enumerate() {
            let (sample, settings) = run(index).await?;
            side.samples.push(sample);
            side.settings = settings;
        }
    }
    Ok(sides)
}

/// Of one peer's settings, that with the highest median.
fn best(sides: &[Side]) -> &Side {
    let median = |side: &Side| spread(side.samples.iter().copied())[1];
    sides.iter().max_by(|one, other| median(one).total_cmp(&median(other))).expect("a peer has settings")
}

impl Comparison<'_> {
    async fn run(
        self,
        rounds: usize,
        mut ours: impl AsyncFnMut() -> Run,
        mut theirs: impl AsyncFnMut() -> Run,
    ) -> anyhow::Result<Row> {
        let sides = in_turn(rounds, 2, async |side| if side == 0 { ours().await } else { theirs().await }).await?;
        Ok(self.of(&sides[0], &sides[1]))
    }

    fn of(self, ours: &Side, theirs: &Side) -> Row {
        let samples = [&ours.samples, &theirs.samples];
        let settings = vec![ours.settings.clone(), theirs.settings.clone()];
        let (scale, unit) = match self.unit {
            Unit::Microseconds => (1e6, "µs"),
            Unit::Milliseconds => (1e3, "ms"),
            Unit::MillionsASecond => (1e-6, "M/s"),
            Unit::ThousandsASecond => (1e-3, "k/s"),
            Unit::Gigabytes => (1e-9, "GB/s"),
            Unit::Megabytes => (1e-6, "MB/s"),
        };
        // A virtual machine's speed jumps as its cores move. Two medians could come from either side of a jump.
        let paired = |compare: fn(f64, f64) -> f64| {
            spread(samples[0].iter().zip(samples[1]).map(|(&ours, &theirs)| compare(ours, theirs)))[1]
        };
        let (ratio, more) = (paired(|ours, theirs| ours / theirs), paired(|ours, theirs| ours - theirs) * scale);
        let [our_text, their_text] = samples.map(|samples| {
            let [least, median, most] = spread(samples.iter().map(|sample| sample * scale));
            let digits = if median < 10.0 { 2 } else { 1 };
            format!("{median:.digits$} {unit} ({least:.digits$} to {most:.digits$})")
        });
        let (outcome, target, met, lead) = match self.target {
            Target::AtLeast(least) => {
                (format!("{ratio:.2}×"), format!("At least {least}×"), ratio >= least, Some(ratio))
            }
            Target::AtMost(most) => {
                (format!("{ratio:.2}×"), format!("At most {most}×"), ratio <= most, Some(1.0 / ratio))
            }
            Target::Plus(most) => (format!("{more:+.1} µs"), format!("At most +{most} µs"), more <= most, None),
        };
        let row = Row::new(
            format!("{}, against {}", self.what, self.against),
            format!("**{outcome}**: {our_text} against {their_text}"),
        );
        Row { settings, lead, ..row.target(target, met) }
    }
}

/// The least, the median and the most.
fn spread(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    [0, values.len() / 2, values.len() - 1].map(|index| values[index])
}
