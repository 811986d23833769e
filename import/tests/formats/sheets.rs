use neap_import::{sheet, trace};

use crate::{assert_refused, each, jobs};

#[test]
fn a_table_reads_the_same_however_it_was_saved() {
    let expected = jobs("submit,duration,gpus,user\n0,97,1,al\n5,1200,2,bo\n");
    assert_eq!((expected[1].submit, expected[1].duration, expected[1].gpus), (5, 1200, 2));
    for text in [
        "sep=;\nJobs in May;;;\n;;;\nsubmit;duration;gpus;user\n0;97,0;1;al\n;;;\n5;1.200;2;bo",
        " Submit \t DURATION\tGPUs\tnote\tUser\n0\t97.0\t1\t\"two\nlines\"\t al\n5\t1 200\t2\t\tbo\n",
        "submit|duration|gpus|user|\n0|97|1|al|\nsubmit|duration|gpus|user|\n5|1.2e3|2|bo|\n",
        "May\n\"submit\", \"duration\", \"gpus\", \"user\"\n0,\"97\" , 1, \"al\",\nMay\n5,\"1,200.0\", 2, bo,\n",
    ] {
        assert_eq!(jobs(text), expected, "{text}");
    }
}

#[test]
fn what_is_ambiguous_is_refused_at_its_own_line() {
    let top = "Title\n\nsubmit,duration,gpus,note\n\n0,1,1,\"two\nlines\"\n";
    for (row, words) in [
        ("0,1.234,1,", "\"1.234\", where the mark"),
        ("0,\"1,234\",1,", "\"1,234\", where the mark"),
        ("0,1,234,1,", "5 cells for 4"),
        ("0,1,1", "3 of the 4"),
        ("0,1,1,\"open\n0,1,1,", "quote"),
        ("0,1,1,\"open\n0,1,1,\"again", "quote"),
        ("0, \"1,200.0\",1", "quote"),
        ("0,\"1\"2,1,", "quote"),
        ("1.59896E+09,1,1,", "rounded"),
        ("0,1,1.5,", "whole number"),
        ("0,1,4294967296,", "whole number"),
        ("0,1,,", "needs a value"),
    ] {
        assert_refused(&format!("{top}{row}"), 7, words);
    }
    assert_refused("\nsubmit,duration,gpus,GPUs\n0,1,1,2", 2, "two columns are headed `gpus`");
    assert_refused("submit,duration,gpus,\"note\n0,1,1,a\n0,1,1,\"b\n0,1,1,c", 1, "quote");
    assert_refused("submit,duration,gpus\n0,1,1\n\n\n0,1,x", 5, "not a number");
    assert_refused("0,1,1\nsubmit,duration,gpus\n0,1,2", 1, "above the header");
}

#[test]
fn problems_are_all_counted_and_safe_to_print() {
    let problems = trace::parse(&format!("submit,duration,gpus\n{}", "0,1,\x1b[2J\n".repeat(500))).unwrap_err();
    assert_eq!(problems.len(), 500);
    assert!(problems[0].message.contains("\\u{1b}[2J"));
}

#[test]
fn a_formula_is_written_as_text_and_reads_back() {
    let users = ["=1+1", "+a", "-a", "@a", "'=a", "'a", "a,\"b\""];
    let rows = users.iter().zip(0..).map(|(user, at)| [&at.to_string(), "1", "1", user].map(str::to_owned).to_vec());
    let text = sheet::write(&["submit", "duration", "gpus", "user"], rows);
    assert!(text.starts_with("submit,duration,gpus,user\n0,1,1,'=1+1\n1,1,1,'+a\n2,1,1,'-a\n3,1,1,'@a\n"), "{text}");
    assert_eq!(each(&text, |job| job.user.unwrap()), users);
    assert_eq!(sheet::write(&["a"], [vec!["\tb".to_owned()]]), "a\n'\tb\n");
}
