//! Has the C compiler check our declarations against a library's headers, which `CPATH` can choose.

use std::io::Write;
use std::process::{Command, Stdio};

/// A C expression, and the value that it must have.
#[derive(Clone, Debug)]
pub struct CFact {
    expression: String,
    value: i128,
    condition: String,
}

impl CFact {
    /// One that holds for every release of the headers.
    pub fn new(expression: impl Into<String>, value: i128) -> Self {
        Self { expression: expression.into(), value, condition: "1".into() }
    }

    /// Where a struct has a field, and its size.
    pub fn of_field(name: &str, field: &str, offset: usize, size: usize) -> [Self; 2] {
        [
            Self::new(format!("offsetof({name}, {field})"), offset as i128),
            Self::new(format!("sizeof((({name} *)0)->{field})"), size as i128),
        ]
    }

    /// Checked only where the preprocessor finds this true.
    #[must_use]
    pub fn only_if(self, condition: impl Into<String>) -> Self {
        Self { condition: condition.into(), ..self }
    }
}

/// Returns the compiler's complaints, if it has any.
pub fn check_c_facts(headers: &[&str], facts: &[CFact]) -> Result<(), String> {
    let mut source = String::from_iter(headers.iter().map(|header| format!("#include <{header}>\n")));
    for CFact { expression, value, condition } in facts {
        let value = *value as u64;
        source += &format!(
            "#if {condition}\n_Static_assert(({expression}) == {value}ull, \"{expression}\");\n#endif\n"
        );
    }
    let mut compiler = Command::new("cc")
        .args(["-fsyntax-only", "-w", "-xc", "-"])
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .expect("this test needs a C compiler");
    compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
    let output = compiler.wait_with_output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&output.stderr).into()) }
}

#[test]
fn a_wrong_offset_is_caught() {
    let check = |offset| {
        check_c_facts(&["stddef.h", "sys/uio.h"], &CFact::of_field("struct iovec", "iov_len", offset, 8))
    };
    assert_eq!(check(8), Ok(()));
    assert!(check(16).unwrap_err().contains("offsetof(struct iovec, iov_len)"));
}
