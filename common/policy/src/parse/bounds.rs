//! Reads the values of limits, quotas and budgets.

use neap_files::toml_reader::{Fields, is_word, whole_number};
use neap_spec::ids::check_label;
use toml::de::DeValue;

use crate::{Bound, Budgets, ModelLimits};

pub fn read_bound(table: &mut Fields, key: &'static str) -> Option<Bound> {
    let wanted = format!("\"unlimited\" or a whole number from 0 to {}, without quotes", u32::MAX);
    table.value(key, &wanted, bound)
}

pub fn read_model_limits(table: &mut Fields, key: &'static str) -> ModelLimits {
    let pairs = |value: &DeValue| -> Option<Vec<(String, Bound)>> {
        let entries = value.as_table()?.iter();
        entries.map(|(model, max)| Some((model.get_ref().to_lowercase(), bound(max.get_ref())?))).collect()
    };
    let mut limits = ModelLimits::new();
    for (model, max) in table.value(key, "GPUs for each model, like { H100 = 8 }", pairs).unwrap_or_default() {
        if let Err(message) = check_label(&format!("a model in `{key}`"), &model) {
            table.problem(key, message);
        } else if limits.insert(model.clone(), max).is_some() {
            table.problem(key, format!("`{key}` has {model:?} twice, as letter case does not count; remove one"));
        }
    }
    limits
}

pub fn read_budgets(table: &mut Fields) -> Budgets {
    let hours = |value: &DeValue| {
        let number = whole_number(value).map(f64::from).or_else(|| value.as_float()?.as_str().parse().ok());
        let number = number.filter(|number| (0.0..=u32::MAX.into()).contains(number));
        number.map(Some).or(is_word(value, "unlimited").then_some(None))
    };
    let wanted = format!("\"unlimited\" or GPU-hours from 0 to {}, without quotes", u32::MAX);
    let [monthly_gpu_hours, total_gpu_hours] =
        ["monthly_gpu_hours", "total_gpu_hours"].map(|key| table.value(key, &wanted, hours).flatten());
    Budgets { monthly_gpu_hours, total_gpu_hours }
}

fn bound(value: &DeValue) -> Option<Bound> {
    if is_word(value, "unlimited") { Some(Bound::Unlimited) } else { whole_number(value).map(Bound::AtMost) }
}
