//! Sizes as error messages and commands show them.

/// A number of bytes, for people to read.
pub fn format_size(bytes: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"];
    let power = bytes.max(1).ilog(1024);
    let value = format!("{:.1}", bytes as f64 / 1024_u64.pow(power) as f64);
    format!("{} {}", value.trim_end_matches(".0"), units[power as usize])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_write_them() {
        assert_eq!([0, 65_536, 3 << 19, 2 << 30].map(format_size), ["0 B", "64 KiB", "1.5 MiB", "2 GiB"]);
    }

    #[test]
    fn a_size_takes_the_largest_unit_that_fits() {
        assert_eq!(
            [0, 1023, 1536, 16 << 30, u64::MAX].map(format_size),
            ["0 B", "1023 B", "1.5 KiB", "16 GiB", "16 EiB"]
        );
    }
}
