//! The comparisons as an SVG: how many times its peer's speed Laneway has, on a scale of doublings.

use std::fmt::Write;

use crate::report::Row;

const LINE: usize = 24;
/// Where a ratio of one lies, and the width of a doubling.
const EVEN: f64 = 760.0;
const DOUBLING: f64 = 48.0;

fn x(ratio: f64) -> f64 {
    EVEN + ratio.log2().clamp(-3.0, 4.0) * DOUBLING
}

pub fn draw(rows: &[Row]) -> String {
    let bars: Vec<_> = rows.iter().filter_map(|row| Some((row.what.replace('`', ""), row.lead?))).collect();
    let bottom = (bars.len() + 2) * LINE;
    let mut svg = format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="-60 0 1080 {}" font-family="sans-serif" font-size="13">
<rect x="-60" width="100%" height="100%" fill="#fff"/>
<text x="510" y="22" text-anchor="middle" font-weight="bold">Laneway's speed as a multiple of its peer's.</text>
"##,
        bottom + LINE
    );
    for ratio in [0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0] {
        let (x, y) = (x(ratio), bottom + 14);
        let _ = writeln!(
            svg,
            r##"<path d="M{x} 40V{bottom}" stroke="#ccc"/><text x="{x}" y="{y}" text-anchor="middle">{ratio}×</text>"##
        );
    }
    for (line, (what, ratio)) in (2..).zip(bars) {
        let (y, colour) = (line * LINE, if ratio >= 1.0 { "#2b7bba" } else { "#d9730d" });
        let _ = writeln!(
            svg,
            r##"<text x="605" y="{text}" text-anchor="end">{what}</text><path d="M{EVEN} {middle}H{:.0}" stroke="{colour}" stroke-width="14"/><text x="1012" y="{text}" text-anchor="end">{ratio:.2}×</text>"##,
            x(ratio),
            text = y + 13,
            middle = y + 9,
        );
    }
    svg + "</svg>\n"
}
