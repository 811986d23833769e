//! Dates as `SLURM_TIME_FORMAT` asks for them.

use std::sync::LazyLock;

use jiff::Zoned;
use jiff::fmt::strtime::{BrokenDownTime, Config, PosixCustom};
use neap_spec::units::Time;

use crate::{print, units};

const STANDARD: &str = "%Y-%m-%dT%H:%M:%S";

static FORMAT: LazyLock<String> = LazyLock::new(|| match std::env::var("SLURM_TIME_FORMAT") {
    Ok(format) if format == "relative" || format.contains('%') => format,
    Ok(format) if !format.is_empty() && format != "standard" => {
        print::error(format_args!("SLURM_TIME_FORMAT={format:.40} is not standard, relative or a strftime format"));
        STANDARD.to_owned()
    }
    _ => STANDARD.to_owned(),
});

pub fn format(time: Time) -> String {
    let date = units::local(time);
    write(&date, if *FORMAT == "relative" { relative_format(&date, &units::local(Time::now())) } else { &FORMAT })
}

pub fn format_or(time: Option<Time>, otherwise: &str) -> String {
    time.map_or_else(|| otherwise.to_owned(), format)
}

/// The line that starts a long or repeated listing.
pub fn banner() -> String {
    write(&units::local(Time::now()), "%a %b %d %H:%M:%S %Y\n")
}

fn write(date: &Zoned, format: &str) -> String {
    let config = Config::new().custom(PosixCustom::new()).lenient(true);
    BrokenDownTime::from(date).to_string_with_config(&config, format).unwrap_or_else(|_| format.to_owned())
}

fn relative_format(date: &Zoned, now: &Zoned) -> &'static str {
    match date.date().duration_since(now.date()).as_hours() / 24 {
        -1 => "Ystday %H:%M",
        0 => "%H:%M:%S",
        1 => "Tomorr %H:%M",
        2..=6 => "%a %H:%M",
        -365..=365 => "%-d %b %H:%M",
        _ => "%-d %b %Y",
    }
}

#[cfg(test)]
mod tests {
    use jiff::civil::date;
    use jiff::tz::TimeZone;

    use super::*;

    #[test]
    fn a_relative_date_says_less_the_nearer_it_is() {
        let at = |year, month, day| date(year, month, day).at(9, 5, 7, 0).to_zoned(TimeZone::UTC).unwrap();
        let dates = [at(2025, 3, 9), at(2025, 3, 10), at(2025, 3, 13), at(2025, 2, 1), at(2020, 2, 1)];
        assert_eq!(
            dates.map(|date| write(&date, relative_format(&date, &at(2025, 3, 10)))),
            ["Ystday 09:05", "09:05:07", "Thu 09:05", "1 Feb 09:05", "1 Feb 2020"]
        );
    }
}
