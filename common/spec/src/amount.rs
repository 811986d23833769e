//! An exact amount that may be a fraction, such as of GPUs.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A number of units, of which [`Amount::WHOLE`] make one. A whole amount is encoded as an integer.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount(pub u64);

impl Amount {
    /// It divides by every number up to 10, so that equal shares fill a GPU exactly.
    pub const WHOLE: u64 = 10_080;
    pub const ONE: Self = Self(Self::WHOLE);

    pub fn whole(count: u64) -> Self {
        Self(count.saturating_mul(Self::WHOLE))
    }

    /// `part` over `all`, rounded up.
    pub fn ratio(part: u64, all: u64) -> Self {
        let units = (u128::from(part) * u128::from(Self::WHOLE)).div_ceil(all.max(1).into());
        Self(units.try_into().unwrap_or(u64::MAX))
    }

    pub fn times(self, count: u64) -> Self {
        Self(self.0.saturating_mul(count))
    }

    pub fn rounded_up(self) -> u64 {
        self.0.div_ceil(Self::WHOLE)
    }

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / Self::WHOLE as f64
    }

    fn is_whole(self) -> bool {
        self.0.is_multiple_of(Self::WHOLE)
    }
}

/// Writes at most three decimals, rounded up.
impl fmt::Display for Amount {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let thousandths = (u128::from(self.0) * 1000).div_ceil(Self::WHOLE.into());
        let text = format!("{}.{:03}", thousandths / 1000, thousandths % 1000);
        formatter.pad(text.trim_end_matches('0').trim_end_matches('.'))
    }
}

impl Serialize for Amount {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if self.is_whole() { serializer.serialize_u64(self.rounded_up()) } else { self.as_f64().serialize(serializer) }
    }
}

impl<'de> Deserialize<'de> for Amount {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        f64::deserialize(deserializer).map(|number| Self((number * Self::WHOLE as f64).round() as u64))
    }
}

impl JsonSchema for Amount {
    fn schema_name() -> Cow<'static, str> {
        "Amount".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({ "type": "number", "minimum": 0, "description": "An integer, unless parts of GPUs are counted" })
    }
}

#[cfg(test)]
mod tests {
    use super::Amount;

    #[test]
    fn every_fraction_is_stored_exactly_and_a_whole_amount_as_an_integer() {
        for units in 0..=2 * Amount::WHOLE {
            let bytes = rmp_serde::to_vec(&Amount(units)).unwrap();
            assert_eq!(rmp_serde::from_slice::<Amount>(&bytes).unwrap(), Amount(units));
        }
        assert_eq!(rmp_serde::to_vec(&Amount::whole(8)).unwrap(), rmp_serde::to_vec(&8).unwrap());
        let shown = [Amount(0), Amount(1), Amount::ratio(10, 80), Amount::whole(100)].map(|each| each.to_string());
        assert_eq!(shown, ["0", "0.001", "0.125", "100"]);
    }
}
