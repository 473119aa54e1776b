//! Medians, spreads and ratios, as rows of a Markdown table.

use std::fmt::{self, Write as _};

/// One figure from each run.
#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }
}

impl fmt::Display for Samples {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return Ok(());
        }
        let places = (2.0 - self.median().log10().floor()).clamp(0.0, 3.0) as usize;
        write!(f, "{:.places$}", self.median())?;
        match self.0.len() {
            1 => Ok(()),
            _ => write!(f, " ({:.places$}–{:.places$})", self.quantile(0.0), self.quantile(1.0)),
        }
    }
}

/// How many times better than the peer crwatcher should be.
#[derive(Clone, Copy)]
pub enum Goal {
    Less(Option<f64>),
    More(Option<f64>),
}

/// The rows so far that have a target, with their ratios.
#[derive(Default)]
pub struct Table(Vec<(String, f64, f64)>);

impl Table {
    pub fn heading(&self, title: &str) {
        self.heading_against(title, "plain kube-rs");
    }

    pub fn heading_against(&self, title: &str, peer: &str) {
        println!("\n| {title} | crwatcher | {peer} | Floor | Ratio | Target |\n|---|---|---|---|---|---|");
    }

    pub fn row(&mut self, what: &str, [ours, peer, floor]: [&Samples; 3], goal: Goal) {
        let (ratio, target) = match goal {
            Goal::Less(target) => (peer.median() / ours.median(), target),
            Goal::More(target) => (ours.median() / peer.median(), target),
        };
        let verdict = target.map(|target| format!("{target}x: {}", verdict(ratio >= target))).unwrap_or_default();
        println!("| {what} | {ours} | {peer} | {floor} | {ratio:.2}x | {verdict} |");
        self.0.extend(target.map(|target| (what.to_owned(), ratio, target)));
    }

    /// Each ratio as a bar on a logarithmic scale, with a mark at its target.
    pub fn chart(&self) -> String {
        let x = |ratio: f64| 400.0 + 65.0 * ratio.max(0.51).log2();
        let mut svg = format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 800 {}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
<text x="10" y="22" font-weight="bold">Times better than plain kube-rs (log scale; the black mark is the target)</text>
"#,
            45 + 26 * self.0.len()
        );
        for (y, (what, ratio, target)) in (38..).step_by(26).zip(&self.0) {
            let (colour, text) = (if ratio >= target { "#2a7f62" } else { "#d1802d" }, y + 14);
            _ = writeln!(
                svg,
                r#"<text x="328" y="{text}" text-anchor="end">{what}</text><rect x="335" y="{y}" width="{:.0}" height="18" fill="{colour}"/><rect x="{:.0}" y="{}" width="2" height="22"/><text x="{:.0}" y="{text}">{ratio:.1}x</text>"#,
                x(*ratio) - 335.0,
                x(*target),
                y - 2,
                x(ratio.max(*target)) + 8.0,
            );
        }
        svg + "</svg>\n"
    }
}

pub fn verdict(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}
