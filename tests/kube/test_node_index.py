from hypothesis import given
from hypothesis import strategies as st

from nvdp.kube import objects
from nvdp.kube.node_index import NodeIndex
from nvdp.kube.scheduling import selects

NODES = [
    objects.ApiNode(objects.Metadata(f"n{n}", labels={"host": f"n{n}", "zone": f"n{n % 2}"}))
    for n in range(4)
]
names = st.sampled_from(["n0", "n1", "n2", "gone"])
label_keys = st.sampled_from(["host", "zone", "absent"])


def requirements(keys):
    operators = st.sampled_from(["In", "NotIn", "Exists", "DoesNotExist"])
    made = st.builds(objects.Requirement, operators, keys, values=st.lists(names, max_size=2).map(tuple))
    return st.lists(made, max_size=2).map(tuple)


terms = st.builds(objects.SelectorTerm, requirements(label_keys), requirements(st.just("metadata.name")))


def spec_of(selector=(), terms=(), node_name=None):
    affinity = objects.Affinity(objects.NodeAffinity(required=objects.NodeSelector(tuple(terms))))
    return objects.PodSpec(node_name=node_name, node_selector=dict(selector), affinity=affinity)


@given(st.dictionaries(label_keys, names, max_size=2), st.lists(terms, max_size=2), st.none() | names)
def test_index_gives_just_the_nodes_that_a_pod_selects(selector, terms, node_name):
    spec = spec_of(selector, terms, node_name)
    selected = {node.name for node in NODES if selects(spec, node) and node_name in (None, node.name)}
    assert selected == NodeIndex(NODES).candidates(spec)


def test_pinned_pod_has_one_candidate_however_it_is_pinned():
    by_label = objects.SelectorTerm((objects.Requirement("In", "host", values=("n1",)),))
    by_field = objects.SelectorTerm((), (objects.Requirement("In", "metadata.name", values=("n1",)),))
    for spec in (
        spec_of({"host": "n1"}),
        spec_of(terms=[by_label]),
        spec_of(terms=[by_field]),
        spec_of(node_name="n1"),
    ):
        assert NodeIndex(NODES).candidates(spec) == {"n1"}
