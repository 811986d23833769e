//! Accounts are refused at a line of one of the files, or make a valid policy. A form feed starts another file.
#![no_main]

use neap_policy::Policy;

libfuzzer_sys::fuzz_target!(|text: &str| {
    let files: Vec<(&str, &str)> = ["a", "b", "c"].into_iter().zip(text.split('\x0c')).collect();
    match neap_import::accounts::parse(&files) {
        Ok(imported) => {
            assert_eq!(Policy::parse(&imported.policy.to_toml()), Ok(imported.policy));
            assert!(!imported.not_carried.concat().contains(char::is_control));
        }
        Err(problems) => {
            assert!(!problems.is_empty());
            for (file, problem) in problems {
                let (_, text) = files.iter().find(|(name, _)| *name == file).unwrap();
                assert!((1..=text.split('\n').count()).contains(&problem.line), "{problem}");
                assert!(!problem.message.contains(char::is_control), "{problem:?}");
                assert!(!problem.message.starts_with("the policy made from this"), "{problem}");
            }
        }
    }
});
