//! An engine's own `/metrics`.

use paceline_protocol::{Dialect, MetricNames};
use reqwest::Method;

use crate::Link;

const PATIENCE: std::time::Duration = std::time::Duration::from_secs(2);

/// Picks one series' names out of a dialect's.
type Names = fn(&MetricNames) -> &'static [&'static str];

/// A page in Prometheus' text format. It tells whose it is, so every dialect's names are tried.
#[derive(Debug, Default)]
pub struct MetricsPage(pub String);

/// One line of a page.
#[doc(hidden)]
pub struct Series<'a> {
    labels: &'a str,
    pub value: f64,
}

impl<'a> Series<'a> {
    pub fn label(&self, name: &str) -> Option<&'a str> {
        label_in(self.labels, name)
    }
}

fn label_in<'a>(text: &'a str, name: &str) -> Option<&'a str> {
    let after = |opener: char| {
        let (_, rest) = text.split_once(&format!("{opener}{name}=\""))?;
        rest.split('"').next()
    };
    after(',').or_else(|| after('{'))
}

impl MetricsPage {
    pub async fn fetch(link: &Link) -> Option<Self> {
        let response = link
            .request(Method::GET, "/metrics")
            .timeout(PATIENCE)
            .send()
            .await
            .ok()?;
        response
            .error_for_status()
            .ok()?
            .text()
            .await
            .ok()
            .map(Self)
    }

    /// A count, added up over its labels.
    pub fn sum(&self, names: Names) -> Option<f64> {
        self.first_known(names, |a, b| a + b)
    }

    /// A share, at its largest over its labels.
    pub fn max(&self, names: Names) -> Option<f64> {
        self.first_known(names, f64::max)
    }

    /// Of any exporter's gauge, added up over its labels.
    pub fn total(&self, name: &str) -> Option<f64> {
        self.values(name).into_iter().reduce(|a, b| a + b)
    }

    /// The first value that any series has for this label.
    pub(super) fn label(&self, name: &str) -> Option<&str> {
        label_in(&self.0, name)
    }

    /// Those of one metric that have a finite value.
    #[doc(hidden)]
    pub fn series<'a>(&'a self, name: &'a str) -> impl Iterator<Item = Series<'a>> {
        self.0.lines().filter_map(move |line| {
            let rest = line
                .strip_prefix(name)
                .filter(|rest| rest.starts_with(['{', ' ']))?;
            let (labels, after_labels) = rest.rsplit_once('}').unwrap_or(("", rest));
            let value: f64 = after_labels.split_whitespace().next()?.parse().ok()?;
            value.is_finite().then_some(Series { labels, value })
        })
    }

    fn first_known(&self, names: Names, join: fn(f64, f64) -> f64) -> Option<f64> {
        let mut known = Dialect::all().flat_map(|dialect| names(&dialect.quirks.metrics));
        known.find_map(|name| self.values(name).into_iter().reduce(join))
    }

    /// Under priority scheduling, sglang lists a gauge both per priority and in total.
    fn values(&self, name: &str) -> Vec<f64> {
        let is_total = |series: &Series| series.label("priority") == Some("");
        let has_totals = self.series(name).any(|series| is_total(&series));
        let counted = self
            .series(name)
            .filter(|series| is_total(series) == has_totals);
        counted.map(|series| series.value).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_metric_is_summed_over_its_labels_and_not_confused_with_a_longer_name() {
        let page = "# HELP vllm:num_requests_waiting 9\nvllm:num_requests_waiting{engine=\"0\",model=\"a b\"} 2.0\n\
                    vllm:num_requests_waiting{engine=\"1\"} 3 1700000000\nvllm:num_requests_waiting_by_reason{r=\"x\"} 50\n";
        let page = MetricsPage(page.to_owned());
        assert_eq!(page.sum(|names| names.waiting), Some(5.0));
        assert_eq!(page.sum(|names| names.running), None);
    }

    #[test]
    fn a_total_is_not_added_to_its_own_parts() {
        let line = |priority, value| {
            format!("sglang:num_running_reqs{{priority=\"{priority}\"}} {value}\n")
        };
        let page = MetricsPage(line("", 3) + &line("0", 1) + &line("9", 2));
        assert_eq!(page.sum(|names| names.running), Some(3.0));
    }
}
