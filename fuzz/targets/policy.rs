//! A policy is refused at a line of the file, or reads back the same from what neap writes.
#![no_main]

use neap_policy::Policy;
use neap_protocol::codec;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match Policy::parse(text) {
        Ok(policy) => {
            assert_eq!(Policy::parse(&policy.to_toml()).as_ref(), Ok(&policy));
            assert_eq!(codec::decode::<Policy>(&codec::encode(&policy)).unwrap(), policy);
            for association in policy.associations() {
                assert!(policy.lineage(&association.bank).nth(text.len()).is_none(), "the banks form a loop");
            }
        }
        Err(problems) => {
            assert!(!problems.is_empty());
            for problem in problems {
                assert!((1..=text.split('\n').count()).contains(&problem.line), "{problem}");
                assert!(!problem.message.contains(char::is_control), "{problem:?}");
            }
        }
    }
});
