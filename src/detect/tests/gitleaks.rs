//! A gitleaks file means what it means to gitleaks.

use super::*;
use crate::detect::gitleaks::File;

#[track_caller]
fn check_file(file: &File, text: &str) {
    assert_eq!(file.warnings, []);
    check_with(&Engine::new([7; 32], &file.rules(), &[]), &[("a.js", text)]);
}

#[test]
fn a_regex_has_gos_syntax() {
    for (regex, text) in [
        (r"\<pin\>(\d+)\</pin\>", "<pin>«4821»</pin> pin4821/pin"),
        (r"id=([\w-.]+)", "id=«ab-c.d»,e"),
        (r"id=([\d-z]+)", "id=«12-z»a"),
        (r"id=([a-c-e]+)", "id=«ab-e»d"),
        (r"id=([+--]+)", "id=«+,-+»."),
        (r"id=([]a[^]+)", "id=«a][^»b"),
        (r"id=([[:digit:]-x~~]+)", "id=«1-x~»y"),
        (r"\Qa.b(\E(\d+)\Q)*", "a.b(«1234»)* aXb(1234)*"),
        (r"\101\075(\d+)", "A=«1234»"),
        (r"x{,2}(\d+)", "x{,2}«1234» xx5678"),
        (r"id=(\p{^L}+)", "id=«12.3»a"),
        (r"(?P<1st>a\d+)|(?P<1st>b\d+)", "«a123» «b456»"),
        (r"(?P<name>\w+)#(?P<secret>\d+)", "door#«1234»"),
        (r"(?i)clé=(\w+)", "CLÉ=«abcd»é"),
        (r"\xe9=(\w+)\b", "é=«abcd»é"),
    ] {
        check_file(&File::parse(&format!("[[rules]]\nid = 'a'\nregex = '''{regex}'''")).unwrap(), text);
    }
}

#[test]
fn keys_have_any_case_and_values_any_type_that_fits() {
    let file = "[[Rules]]\nID = 7\nRegex = '(b)-(\\w+)'\nSECRETGROUP = '2'\nEntropy = '1.5'\nKeywords = 'b-'\n\
        [Rules.AllowList]\nStopWords = 'Demo'";
    check_file(&File::parse(file).unwrap(), "b-«wxyz» b-aaab b-xDEMOx");
}

#[test]
fn an_allow_list_has_a_condition_and_a_target() {
    for (list, text) in [
        ("condition = '&&'\nregexes = ['^1']\npaths = ['docs']", "b-«1234»"),
        ("condition = 'And'\nregexes = ['^1']\ncommits = ['abc']", "b-«1234»"),
        ("condition = '&&'\nregexes = ['^1']\nstopwords = ['9']", "b-«1234» b-«9234» b-1239"),
        ("condition = 'AND'\nregexes = ['^1']", "b-1234 b-«9234»"),
        ("condition = '||'\nregexes = ['^1']\nstopwords = ['9']\npaths = ['js']", "b-1234 b-9234 b-«2345»"),
        ("regexTarget = 'match'\nregexes = ['^b-1']", "b-1234 b-«2341»"),
        ("regexTarget = 'line'\nregexes = ['^demo.*!']", "demo b-1234 !\nb-«1234» !"),
        ("targetRules = ['other']\nregexes = ['^1']", "b-«1234»"),
    ] {
        let file = format!("[[rules]]\nid = 'a'\nregex = 'b-(\\d+)'\n[[allowlists]]\n{list}");
        check_file(&File::parse(&file).unwrap(), text);
    }
}

#[test]
fn a_rule_may_only_change_one_that_it_extends() {
    assert!(File::parse("[extend]\nuseDefault = true\n[[rules]]\nid = 'generic-api-key'\nentropy = 4").is_ok());
    let base = "[[rules]]\nid = 'a'\nregex = 'a-(\\d+)'\n[[rules]]\nid = 'b'\nregex = 'b-(\\d+)'\n\
        [[rules]]\nid = 'c'\nregex = 'c-(\\d+)'";
    let mut file =
        File::parse("[extend]\npath = 'x'\ndisabledRules = ['b']\n[[rules]]\nid = 'a'\nentropy = 1").unwrap();
    file.extend(File::parse(base).unwrap());
    check_file(&file, "a-«1234» a-1111 b-1234 c-«1111»");
}

#[test]
fn a_rule_that_is_never_reported_masks_nothing() {
    let file = "[[rules]]\nid = 'a'\nregex = 'a-(\\d+)'\nskipReport = true\n\
        [[rules]]\nid = 'b'\nregex = 'b-(\\d+)'\nskipReport = true\n\
        [[rules]]\nid = 'c'\nregex = 'c-(\\d+)'\n[[rules.required]]\nid = 'b'";
    check_file(&File::parse(file).unwrap(), "a-1234 b-«1234» c-«1234»");
}

#[test]
fn a_fault_in_a_part_that_was_once_passed_over_is_a_warning() {
    for part in
        ["[[Rules]]\nregex = '('", "[allowlist]\nregexTarget = 'line'\nregexes = ['(']", "[allowlist]\ncondition = 'x'"]
    {
        let file = File::parse(&format!("[[rules]]\nid = 'a'\nregex = 'b'\n{part}")).unwrap();
        assert_eq!((file.rules().len(), file.warnings.len()), (1, 1), "{part}");
    }
}
