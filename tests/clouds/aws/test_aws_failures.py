import pytest

from gpufleet.support.failures import Denied, Gone, Malformed, Unavailable
from gpufleet_sim.http import Reply


def error(code, message="", status=400):
    return Reply({"__type": code, "Message": message}, status)


@pytest.mark.parametrize(
    ("call", "reply", "kind"),
    [
        ("DescribeCluster", error("ResourceNotFound"), Gone),
        ("DescribeCluster", error("ValidationException", "Could not find cluster sim000000001"), Gone),
        ("ListClusterNodes", error("ValidationException", "The page token was not found"), Malformed),
        ("ListClusters", error("ResourceNotFound"), Malformed),
        ("DescribeCluster", Reply(b"<html>private</html>", 404), Malformed),
        ("DescribeCluster", Reply(b"<html>private</html>", 403), Denied),
        ("DescribeCluster", Reply(b"<html>private</html>", 502), Unavailable),
        ("DescribeCluster", {"ClusterArn": "private", "InstanceGroups": []}, Malformed),
        ("DescribeCluster", Reply([], 403), Denied),
        ("DescribeClusterNode", {}, Malformed),
        ("GetCallerIdentity", Reply(b"<html>private</html>"), Malformed),
        ("GetCallerIdentity", Reply(b"<html>private"), Malformed),
        ("GetCallerIdentity", Reply(b"<a><GetCallerIdentityResult/></a>"), Malformed),
        ("ListClusters", {"ClusterSummaries": [], "NextToken": 7}, Malformed),
        ("ListClusters", {}, Malformed),
        ("ListClusters", [], Malformed),
        ("ListClusters", {"ClusterSummaries": {}}, Malformed),
        ("ListClusterNodes", {"ClusterNodeSummaries": None}, Malformed),
        (
            "ListClusterNodes",
            {"ClusterNodeSummaries": [{"InstanceGroupName": "a", "InstanceStatus": {"Status": "Running"}}]},
            Malformed,
        ),
    ],
)
def test_bad_replies_are_sorted_and_never_quoted(world, server, aws, call, reply, kind):
    world.add_cluster("aws", "train", 1)
    server.canned[call] = reply
    with pytest.raises(kind) as raised:
        aws.read()
    assert raised.value.operation == call
    assert "private" not in str(raised.value)


def test_the_sdk_adds_no_retries_to_the_shared_policys_three_attempts(server, aws):
    server.weather.inject("unavailable", "ListClusters")
    with pytest.raises(Unavailable):
        aws.list_clusters()
    assert server.weather.calls["ListClusters"] == 3


@pytest.mark.parametrize(("reply", "warned"), [({}, False), ({"Unexpected": 1}, True), (Reply(b""), True)])
def test_only_a_proper_reply_may_leave_out_its_tags(world, server, aws, reply, warned):
    world.add_cluster("aws", "train", labels={"team": "a"})
    aws.read()
    server.canned["ListTags"] = reply
    assert aws.read().cluster.labels == ({"team": "a"} if warned else {})
