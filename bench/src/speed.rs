//! Laneway beside its peers. Each comparison runs the two in turn, so that whatever else the machine does falls on both.

pub mod chart;
pub mod counted;
pub mod grpc;
pub mod guest;
pub mod idle_peers;
mod job;
mod peers;
pub mod python;
pub mod ring;
pub mod store;
pub mod streams;

use crate::report::Row;

const ROUNDS: usize = 5;

#[derive(Clone, Copy)]
enum Unit {
    /// Of seconds.
    Microseconds,
    MillionsASecond,
    /// Of bytes a second.
    Gigabytes,
    Megabytes,
    ThousandsASecond,
}

#[derive(Clone, Copy)]
enum Target {
    /// Of our median to the peer's.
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

impl Comparison<'_> {
    async fn run(
        self,
        rounds: usize,
        mut ours: impl AsyncFnMut() -> Run,
        mut theirs: impl AsyncFnMut() -> Run,
    ) -> anyhow::Result<Row> {
        let (mut samples, mut settings) = ([Vec::new(), Vec::new()], Vec::new());
        for _ in 0..rounds {
            let results = [ours().await?, theirs().await?];
            samples.iter_mut().zip(&results).for_each(|(samples, (value, _))| samples.push(*value));
            settings = results.map(|(_, settings)| settings).into();
        }
        let (scale, unit) = match self.unit {
            Unit::Microseconds => (1e6, "µs"),
            Unit::MillionsASecond => (1e-6, "M/s"),
            Unit::ThousandsASecond => (1e-3, "k/s"),
            Unit::Gigabytes => (1e-9, "GB/s"),
            Unit::Megabytes => (1e-6, "MB/s"),
        };
        let [(ours, our_text), (theirs, their_text)] = samples.map(|mut samples| {
            samples.sort_by(f64::total_cmp);
            let [least, median, most] = [0, rounds / 2, rounds - 1].map(|index| samples[index] * scale);
            let digits = if median < 10.0 { 2 } else { 1 };
            (median, format!("{median:.digits$} {unit} ({least:.digits$} to {most:.digits$})"))
        });
        let ratio = ours / theirs;
        let (outcome, target, met, lead) = match self.target {
            Target::AtLeast(least) => {
                (format!("{ratio:.2}×"), format!("At least {least}×"), ratio >= least, Some([ratio, least]))
            }
            Target::AtMost(most) => {
                (format!("{ratio:.2}×"), format!("At most {most}×"), ratio <= most, Some([1.0 / ratio, 1.0 / most]))
            }
            Target::Plus(most) => {
                (format!("{:+.1} µs", ours - theirs), format!("At most +{most} µs"), ours - theirs <= most, None)
            }
        };
        let row = Row::new(
            format!("{}, against {}", self.what, self.against),
            format!("**{outcome}**: {our_text} against {their_text}"),
        );
        Ok(Row { settings, lead, ..row.target(target, met) })
    }
}
