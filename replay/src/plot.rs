//! Draws GPUs in use by kind, and the queue, from the first submission to the last.

use neap_spec::states::Tier;
use neap_spec::text::printable;

use crate::{Replay, Sample};

const LEFT: f64 = 70.0;
const WIDTH: f64 = 900.0;
/// Each column shows the mean over its interval.
const COLUMNS: u32 = 450;
const PANEL: f64 = 400.0;
/// From the bottom up, in colours that stay apart for the colour-blind.
const LAYERS: [(Tier, &str, &str); 4] = [
    (Tier::Guaranteed, "guaranteed training", "#0072b2"),
    (Tier::Preemptible, "preemptible training", "#56b4e9"),
    (Tier::Minimum, "inference minimum", "#d55e00"),
    (Tier::Surplus, "inference surplus", "#f0c35a"),
];

/// Returns an SVG image with one panel for each named replay, all on the same scales.
pub fn plot(replays: &[(&str, &Replay)]) -> String {
    let columns = |replay: &Replay, value_of: &dyn Fn(&Sample) -> u64| -> Vec<f64> {
        let step = seconds_shown(replay) / f64::from(COLUMNS);
        (0..COLUMNS).map(f64::from).map(|at| replay.mean(at * step, (at + 1.0) * step, value_of)).collect()
    };
    let queues: Vec<Vec<f64>> = replays.iter().map(|(_, replay)| columns(replay, &|at| at.waiting_jobs)).collect();
    let longest_queue = queues.iter().flatten().copied().fold(1.0, f64::max).ceil();
    let (width, height) = (LEFT + WIDTH + 30.0, 40.0 + PANEL * replays.len() as f64);
    let mut svg = vec![
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13">"#
        ),
        "<title>GPUs in use and jobs waiting, in a replay on simulated nodes</title>".to_owned(),
        r#"<rect width="100%" height="100%" fill="white"/>"#.to_owned(),
    ];
    for (at, (_, name, colour)) in (0..).zip(LAYERS) {
        let x = LEFT + 200.0 * f64::from(at);
        svg.push(format!(r#"<rect x="{x}" y="14" width="12" height="12" fill="{colour}"/>"#));
        svg.push(text(x + 18.0, 25.0, "start", name));
    }
    for ((at, (name, replay)), queue) in (0..).zip(replays).zip(&queues) {
        let top = 40.0 + PANEL * f64::from(at);
        let gpus = Chart { top: top + 30.0, height: 200.0, max: replay.gpus.max(1) as f64 };
        let jobs = Chart { top: top + 270.0, height: 90.0, max: longest_queue };
        svg.push(text(LEFT, top + 20.0, "start", &format!("{name}: simulated GPUs in use")));
        // Each layer is drawn from the axis up, over the one that includes it.
        for (above, (.., colour)) in LAYERS.iter().enumerate().rev() {
            let stacked = |sample: &Sample| LAYERS[..=above].iter().map(|&(tier, ..)| sample.gpus[tier as usize]).sum();
            svg.push(gpus.area(&columns(replay, &stacked), colour));
        }
        svg.push(text(LEFT, jobs.top - 10.0, "start", "jobs waiting"));
        svg.extend([jobs.area(queue, "#666"), gpus.axis(), jobs.axis()]);
        svg.extend(time_axis(seconds_shown(replay), jobs.top + jobs.height + 18.0));
    }
    svg.join("\n") + "\n</svg>\n"
}

/// The plot ends at the last submission or, if every job was submitted at once, when the last job ends.
fn seconds_shown(replay: &Replay) -> f64 {
    let end = Some(replay.last_submission()).filter(|&last| last > 0).or(replay.timeline.last().map(|last| last.at));
    end.unwrap_or(0).max(1) as f64
}

struct Chart {
    top: f64,
    height: f64,
    max: f64,
}

impl Chart {
    fn y(&self, value: f64) -> f64 {
        self.top + self.height * (1.0 - value / self.max)
    }

    fn area(&self, values: &[f64], colour: &str) -> String {
        let step = WIDTH / f64::from(COLUMNS);
        let steps: String = values.iter().map(|&value| format!("V{:.1}h{step}", self.y(value))).collect();
        format!(r#"<path fill="{colour}" d="M{LEFT} {0}{steps}V{0}z"/>"#, self.y(0.0))
    }

    fn axis(&self) -> String {
        let Self { top, height, max } = *self;
        let frame =
            format!(r#"<rect x="{LEFT}" y="{top}" width="{WIDTH}" height="{height}" fill="none" stroke="gray"/>"#);
        let label = |value: f64| text(LEFT - 6.0, self.y(value).round() + 4.0, "end", &value.to_string());
        frame + &[0.0, (max / 2.0).floor(), max].map(label).concat()
    }
}

fn time_axis(seconds: f64, y: f64) -> impl Iterator<Item = String> {
    let units = [(86_400.0, "d"), (3600.0, "h"), (60.0, "min")];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 3.0 * length).unwrap_or((1.0, "s"));
    let step = (seconds / length / 14.0).ceil();
    let marks = (0..).map(move |mark| f64::from(mark) * step).take_while(move |at| at * length <= seconds);
    marks.map(move |at| text((LEFT + WIDTH * at * length / seconds).round(), y, "middle", &format!("{at} {unit}")))
}

fn text(x: f64, y: f64, anchor: &str, words: &str) -> String {
    let words = printable(words).replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;");
    format!(r#"<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>"#)
}
