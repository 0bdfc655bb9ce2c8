//! Builds the seccomp programs with which init and the command guard refuse system calls.

use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompFilter, SeccompRule};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition};

/// On x86-64, most system calls can also be made under a second number, which has this bit set.
pub(super) const X32: i64 = 0x4000_0000;

/// Returns a rule that matches when the call's argument with this index compares to `value` as `how` says.
///
/// The kernel reads only 32 bits of the arguments in question, so the rule must not compare more.
pub(super) fn when(argument: u8, how: SeccompCmpOp, value: u64) -> Result<SeccompRule, BackendError> {
    SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, how, value)?])
}

/// Returns a program that fails each of `calls` with `errno`, under both of its numbers, and allows all other calls.
/// A call that comes with rules fails only when one of them matches.
pub(super) fn refusing(calls: Vec<(i64, Vec<SeccompRule>)>, errno: i32) -> Result<BpfProgram, BackendError> {
    let rules = calls.into_iter().flat_map(|(number, rules)| [(number | X32, rules.clone()), (number, rules)]);
    let refusal = SeccompAction::Errno(errno as u32);
    SeccompFilter::new(rules.collect(), SeccompAction::Allow, refusal, std::env::consts::ARCH.try_into()?)?.try_into()
}
