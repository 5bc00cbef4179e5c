"""Generates the headers of a message that any program could have written."""

from hypothesis import strategies as st

from celery_dlock.messages.header import Header

texts = st.text(st.characters(exclude_categories=()), max_size=5) | st.sampled_from(
    ["text", "a b", "a:b", "0" * 32, "f" * 60, "x" * 101, "wait", "retry", "rejected", "\ud800"]
)


scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts


anything = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=4,
)


def some_of(**fields):
    return st.fixed_dictionaries({}, optional=fields)


ours = some_of(**dict.fromkeys(Header._fields, texts | anything)) | anything


headers = some_of(
    dlock=ours,
    headers=some_of(dlock=ours, org=anything) | anything,
    **{
        "x-death": st.lists(
            some_of(reason=st.just("rejected"), count=anything) | anything, max_size=2
        )
        | anything
    },
    **dict.fromkeys(
        ("retries", "parent_id", "replaced_task_nesting", "dlock_orders", "org", "sent_at"),
        anything,
    ),
)
