//! When something that veilfs needs is damaged or missing, it says what is lost and how to go on.

use crate::as_both_users;
use crate::common::Shop;

as_both_users!(a_low_limit_of_open_files_is_raised_or_named);

fn a_low_limit_of_open_files_is_raised_or_named(shop: &mut Shop) {
    shop.commit_all();
    let mount = "veilfs mount --background . ../safe; cat ../safe/conf/dev.txt; veilfs unmount ../safe";
    for command in [mount, "veilfs run -q -- cat conf/dev.txt"] {
        shop.outside(&format!("ulimit -n 16; {command}")).fails_with("may open only 16 files");
        for enough in ["-Sn 16", "-n 64"] {
            assert!(shop.outside(&format!("ulimit {enough}; {command}")).ok().ends_with("dev\n"));
        }
    }
}
