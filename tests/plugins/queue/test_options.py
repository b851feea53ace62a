import pytest

import ackwire
from ackwire import ConfigError


def configured(**options):
    return ackwire.open_broker("sqlite:///queue.db", options)


@pytest.mark.parametrize("limits", ["1,2,2147483647", " 1 , 2 ,2147483647 ", [1, 2, 2**31 - 1]])
def test_limits_are_a_string_or_a_list_and_other_follows_edifact(limits):
    stored = configured(size_limits={"edifact": limits}).options.stored()["size_limits"]
    assert stored["edifact"] == stored["other"] == [1, 2, 2147483647]
    assert stored["xml"] == [100_000, 2_000_000, 10_000_000]


@pytest.mark.parametrize(
    ("limits", "cause"),
    [
        ("1,2,2147483648", "2147483647"),
        ("1,3,2", "ascend"),
        ("1,1,2", "ascend"),
        ("0,1,2", "ascend"),
        *((wrong, "three whole") for wrong in ("1,2", "1,2,3,4", "1,2,x", "-1,2,3", "", 5)),
        ([1, 2.5, 3], "three whole"),
        ([True, 2, 3], "three whole"),
    ],
)
def test_wrong_limits_are_refused(limits, cause):
    with pytest.raises(ConfigError, match=f"size_limits.xml.*{cause}"):
        configured(size_limits={"xml": limits})


@pytest.mark.parametrize("per_run", [{}, {"small": 0, "exclusive": False}])
def test_a_service_that_takes_nothing_is_refused(per_run):
    with pytest.raises(ConfigError, match="takes nothing"):
        configured(per_run=per_run)


def test_the_defaults():
    options = configured().options
    assert (options.lease, options.run_delay, options.report_errors) == (30, 1, True)
    assert (options.duplicate_window, options.duplicate_delay) == (0, 2)
    assert (configured().concurrency, configured(per_run={"large": 1}).concurrency) == (1, 4)


@pytest.mark.parametrize(
    ("old", "ours"),
    [
        ("EDI_SIZES", "size_limits.edifact"),
        ("xml_sizes", "size_limits.xml"),
        ("B3P_QUEUE_SIZE_GROUP_SMALL_MAX", "per_run.small"),
        ("B3P_QUEUE_SIZE_GROUP_MEDIUM_MAX", "per_run.medium"),
        ("B3P_QUEUE_SIZE_GROUP_LARGE_MAX", "per_run.large"),
        ("B3P_QUEUE_SIZE_GROUP_EXECUTE_EXCLUSIV", "per_run.exclusive"),
        ("B3P_SERVICE_SCHEDULING_DELAY", "run_delay"),
        ("B3P_SYNC_EXECUTION", "concurrency = 1"),
        ("LAST_REFERENCE_ID_MAX_SIZE", "duplicate_window"),
        ("BUFFER_TIME", "duplicate_delay"),
        ("LOG_QUEUE_SPECIFIC_ERRORS_IN_SYSTEM_ERRORS", "report_errors"),
    ],
)
def test_a_queueservice3_property_is_answered_with_our_key(old, ours):
    with pytest.raises(ConfigError, match=f"{old}.*{ours}"):
        configured(**{old: "1"})


@pytest.mark.parametrize("url", ["sqlite://queue.db", "sqlite://", "sqlite:///:memory:"])
def test_a_sqlite_url_must_name_a_file(url):
    with pytest.raises(ConfigError, match=r"sqlite:///queue\.db"):
        ackwire.open_broker(url, {})
