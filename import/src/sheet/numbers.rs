//! Numbers, with either decimal mark and with or without groups of thousands.

const INVALID: &str = "which is not a number; write it in plain digits, like 1234";
/// A number from this size up is a timestamp, which is wrong if a spreadsheet has rounded it.
const MIN_TIMESTAMP: f64 = 1e6;
const GROUP_MARKS: [char; 7] = [',', '.', ' ', '\u{a0}', '\u{202f}', '\'', '’'];

/// `column_mark` is called only for an ambiguous number, like `1.234`. An error is a cause and a remedy.
pub fn parse(text: &str, column_mark: impl FnOnce() -> Option<char>) -> Result<f64, &'static str> {
    if let Ok(whole) = text.parse::<i64>() {
        return Ok(whole as f64);
    }
    match (parse_with_mark(text, '.'), parse_with_mark(text, ',')) {
        (Some(point), Some(comma)) if point != comma => match column_mark() {
            Some(mark) => Ok(if mark == '.' { point } else { comma }),
            None => Err("where the mark could be for thousands or for decimals; write it like 1234 or 1.2340"),
        },
        (Some(number), _) | (_, Some(number)) => Ok(number),
        _ => match text.replace(',', ".").parse::<f64>() {
            Ok(number) if !number.is_finite() || !text.contains(['e', 'E']) => Err(INVALID),
            Ok(number) if number.abs() >= MIN_TIMESTAMP && may_lack_digits(text) => {
                Err("which a spreadsheet may have rounded; save it with all its digits")
            }
            outcome => outcome.map_err(|_| INVALID),
        },
    }
}

/// R and NumPy write exact numbers with `e`. A spreadsheet writes `E`, and only the digits that it shows.
fn may_lack_digits(text: &str) -> bool {
    let Some((digits, exponent)) = text.split_once('E') else { return false };
    let decimals = digits.split_once(['.', ',']).map_or(0, |(_, decimals)| decimals.len());
    exponent.parse().is_ok_and(|exponent: usize| exponent > decimals)
}

/// The decimal mark, if the number is valid with only one of the two.
pub fn decimal_mark(text: &str) -> Option<char> {
    match (parse_with_mark(text, '.'), parse_with_mark(text, ',')) {
        (Some(_), None) => Some('.'),
        (None, Some(_)) => Some(','),
        _ => None,
    }
}

fn parse_with_mark(text: &str, mark: char) -> Option<f64> {
    let (sign, unsigned) = text.split_at(usize::from(text.starts_with(['-', '+'])));
    let (whole, fraction) = unsigned.split_once(mark).unwrap_or((unsigned, "0"));
    let groups: Vec<&str> = whole.split(GROUP_MARKS).collect();
    let (first, others) = groups.split_first()?;
    let can_lead_groups = (1..=3).contains(&first.len()) && !first.starts_with('0');
    let is_grouped = others.is_empty() || can_lead_groups && others.iter().all(|group| group.len() == 3);
    let is_digits = |part: &&str| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit());
    if !is_grouped || !groups.iter().chain([&fraction]).all(is_digits) {
        return None;
    }
    format!("{sign}{}.{fraction}", groups.concat()).parse().ok().filter(|number: &f64| number.is_finite())
}
