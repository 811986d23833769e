//! Matching the name of a GPU's model, for `--gpu-model` and for limits.

/// Whether each word of `text` is a whole word of `model`, in any order and letter case.
pub fn is_model(model: &str, text: &str) -> bool {
    let is_in_model = |wanted: &str| {
        // The driver writes `RTX 4090`, and Slurm's sites `rtx4090`.
        let mut pairs = words(model).zip(words(model).skip(1));
        words(model).any(|word| is_same(word, wanted))
            || pairs.any(|(first, second)| {
                wanted.split_at_checked(first.len()).is_some_and(|(a, b)| is_same(a, first) && is_same(b, second))
            })
    };
    words(text).next().is_some() && words(text).all(is_in_model)
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|letter: char| !letter.is_alphanumeric()).filter(|word| !word.is_empty())
}

fn is_same(one: &str, other: &str) -> bool {
    one.eq_ignore_ascii_case(other) || !one.is_ascii() && one.to_lowercase() == other.to_lowercase()
}

#[cfg(test)]
mod tests {
    use super::is_model;

    #[test]
    fn only_whole_words_match() {
        let cases: [(&str, &[&str], &[&str]); 5] = [
            ("NVIDIA A100-SXM4-80GB", &["a100", "a100_80gb", "A100-80GB", "80gb a100"], &["a10", "100", "a100-40gb"]),
            ("NVIDIA L40S", &["l40s", "nvidia l40s"], &["l4", "l40", "", "-"]),
            ("NVIDIA GH200 480GB", &["gh200"], &["h200", "80gb"]),
            ("NVIDIA GeForce RTX 4090", &["4090", "rtx4090", "rtx_4090"], &["rtx409", "rtx40900"]),
            ("Ündine 7", &["ündine"], &["ü", "ndine"]),
        ];
        for (model, matching, others) in cases {
            matching.iter().for_each(|text| assert!(is_model(model, text), "{text} is {model}"));
            others.iter().for_each(|text| assert!(!is_model(model, text), "{text} is not {model}"));
        }
    }
}
