//! One scrape's values, gathered into families.

use std::collections::BTreeMap;
use std::time::Duration;

use laneway_engine::Histogram;
use prometheus::TextEncoder;
use prometheus::proto::{self, Bucket, Counter, Gauge, LabelPair, Metric, MetricFamily, MetricType};

type Labels<'a> = &'a [(&'static str, String)];

#[derive(Default)]
pub struct Page(BTreeMap<&'static str, MetricFamily>);

fn made<T: Default>(fill: impl FnOnce(&mut T)) -> T {
    let mut value = T::default();
    fill(&mut value);
    value
}

impl Page {
    /// A name that ends in `_total` is a counter's, and any other a gauge's.
    pub fn number(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: u64) {
        if name.ends_with("_total") {
            self.add(name, help, MetricType::COUNTER, labels)
                .set_counter(made(|it: &mut Counter| it.set_value(value as f64)));
        } else {
            self.gauge(name, help, labels, value as f64);
        }
    }

    pub fn gauge(&mut self, name: &'static str, help: &str, labels: Labels<'_>, value: f64) {
        self.add(name, help, MetricType::GAUGE, labels).set_gauge(made(|it: &mut Gauge| it.set_value(value)));
    }

    pub fn histogram(&mut self, name: &'static str, help: &str, labels: Labels<'_>, times: &Histogram) {
        let mut below = 0;
        let buckets = Histogram::bounds().zip(times.counts).map(|(bound, count)| {
            below += count;
            made(|bucket: &mut Bucket| {
                bucket.set_upper_bound(bound.as_secs_f64());
                bucket.set_cumulative_count(below);
            })
        });
        self.add(name, help, MetricType::HISTOGRAM, labels).set_histogram(made(|it: &mut proto::Histogram| {
            it.set_bucket(buckets.collect());
            it.set_sample_count(times.counts.iter().sum());
            it.set_sample_sum(Duration::from_nanos(times.sum_nanos).as_secs_f64());
        }));
    }

    fn add(&mut self, name: &'static str, help: &str, kind: MetricType, labels: Labels<'_>) -> &mut Metric {
        let family = self.0.entry(name).or_insert_with(|| {
            made(|family: &mut MetricFamily| {
                family.set_name(format!("laneway_{name}"));
                family.set_help(help.into());
                family.set_field_type(kind);
            })
        });
        let pair = |(name, value): &(&str, String)| {
            made(|pair: &mut LabelPair| {
                pair.set_name((*name).into());
                pair.set_value(value.clone());
            })
        };
        family.mut_metric().push_mut(Metric::from_label(labels.iter().map(pair).collect()))
    }

    pub fn text(self) -> prometheus::Result<String> {
        TextEncoder::new().encode_to_string(&self.0.into_values().collect::<Vec<_>>())
    }
}
