//! Builds the seccomp programs with which init and the command guard refuse system calls, or hold them for the
//! supervisor.

use seccompiler::{BackendError, BpfProgram, SeccompAction, SeccompFilter, SeccompRule};
use seccompiler::{SeccompCmpArgLen, SeccompCmpOp, SeccompCondition};

/// On x86-64, most system calls can also be made under a second number, which has this bit set.
pub(super) const X32: i64 = 0x4000_0000;

/// The numbers of system calls, each with its rules.
pub(super) type Calls = Vec<(i64, Vec<SeccompRule>)>;

/// Returns a rule that matches when the call's argument with this index compares to `value` as `how` says.
///
/// The kernel reads only 32 bits of the arguments in question, so the rule must not compare more.
pub(super) fn when(argument: u8, how: SeccompCmpOp, value: u64) -> Result<SeccompRule, BackendError> {
    SeccompRule::new(vec![SeccompCondition::new(argument, SeccompCmpArgLen::Dword, how, value)?])
}

/// Returns a program that fails each of `calls` with `errno`, under both of its numbers, and allows all other calls.
/// A call that comes with rules fails only when one of them matches.
pub(super) fn refusing(calls: Calls, errno: i32) -> Result<BpfProgram, BackendError> {
    program(calls, SeccompAction::Errno(errno as u32))
}

/// Like [`refusing`], but the calls wait until the program's listener has answered them.
pub(super) fn holding(calls: Calls) -> Result<BpfProgram, BackendError> {
    // seccompiler does not know that action, so another stands in for it.
    let mut program = program(calls, SeccompAction::Log)?;
    for step in program.iter_mut().filter(|step| u32::from(step.code) == libc::BPF_RET) {
        if step.k == libc::SECCOMP_RET_LOG {
            step.k = libc::SECCOMP_RET_USER_NOTIF;
        }
    }
    Ok(program)
}

fn program(calls: Calls, action: SeccompAction) -> Result<BpfProgram, BackendError> {
    let rules = calls.into_iter().flat_map(|(number, rules)| [(number | X32, rules.clone()), (number, rules)]);
    SeccompFilter::new(rules.collect(), SeccompAction::Allow, action, std::env::consts::ARCH.try_into()?)?.try_into()
}
