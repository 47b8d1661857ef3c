//! The rows that a run prints.

use serde::Serialize;
use weftline::config::Bytes;

use super::timing::Figure;
use crate::output;

/// Changes when a field goes or changes its meaning.
const VERSION: u32 = 1;

#[derive(Serialize)]
pub struct Row {
    version: u32,
    test: &'static str,
    link: &'static str,
    size: usize,
    value: f64,
    unit: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    p99: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    baseline_name: Option<&'static str>,
}

impl Row {
    pub fn new(
        test: &'static str,
        link: &'static str,
        size: usize,
        Figure { value, p99, unit }: Figure,
        baseline: Option<(&'static str, Figure)>,
    ) -> Self {
        let round = |value: f64| (value * 1e4).round() / 1e4;
        let (baseline_name, baseline) = baseline.map(|(name, figure)| (name, round(figure.value))).unzip();
        let (value, p99) = (round(value), p99.map(round));
        Self { version: VERSION, test, link, size, value, unit, p99, baseline, baseline_name }
    }

    fn cells(&self) -> Vec<String> {
        let figure = |value: Option<f64>| value.map(number).unwrap_or_default();
        vec![
            self.test.into(),
            self.link.into(),
            Bytes(self.size).to_string(),
            number(self.value),
            figure(self.p99),
            self.unit.into(),
            figure(self.baseline),
            self.baseline.map(|baseline| format!("{:.2}×", self.value / baseline)).unwrap_or_default(),
            self.baseline_name.unwrap_or_default().into(),
        ]
    }
}

pub fn table(rows: &[Row]) -> String {
    let headings = ["test", "link", "size", "median", "p99", "unit", "beside", "ratio", ""];
    output::table(&headings, &[2, 3, 4, 6, 7], rows.iter().map(Row::cells))
}

/// Whole numbers with their thousands marked, and small ones with decimals.
pub fn number(value: f64) -> String {
    if value < 100.0 {
        return format!("{value:.*}", if value < 10.0 { 2 } else { 1 });
    }
    let mut digits = format!("{value:.0}");
    for at in (1..digits.len()).rev().skip(2).step_by(3) {
        digits.insert(at, ',');
    }
    digits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn numbers_are_easy_to_read() {
        let shown = [0.031, 97.26, 100.0, 999.6, 123_456.0, 24e6].map(number);
        assert_eq!(shown, ["0.03", "97.3", "100", "1,000", "123,456", "24,000,000"]);
    }
}
