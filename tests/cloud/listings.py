"""What the handlers share: ids, tags, filters and pages."""

import secrets
from datetime import datetime, timezone

import jmespath

from tests.cloud.policies import like
from tests.cloud.wire import Refusal


def new_id(prefix):
    return f"{prefix}-0{secrets.token_hex(8)}"


def now():
    return datetime.now(timezone.utc).replace(microsecond=0)


def tags_of(resource):
    return {tag["Key"]: tag.get("Value", "") for tag in (resource or {}).get("Tags") or []}


def tags_for(params, kind):
    specifications = params.get("TagSpecifications", [])
    return [tag for s in specifications if s["ResourceType"] == kind for tag in s.get("Tags", [])]


def filtered(resources, params, paths):
    """`paths` says where in a resource each filter looks."""
    filters = params.get("Filters", [])
    if sum(len(each.get("Values", [])) for each in filters) > 200:
        raise Refusal(
            "FilterLimitExceeded",
            "The maximum number of filter values specified on a single call is 200",
        )

    def values(resource, name):
        if name == "tag-key":
            return list(tags_of(resource))
        if name.startswith("tag:"):
            found = tags_of(resource).get(name.removeprefix("tag:"))
        elif paths[name].isalpha():  # jmespath is slow over the thousands of offerings
            found = resource.get(paths[name])
        else:
            found = jmespath.search(paths[name], resource)
        return [] if found is None else found if isinstance(found, list) else [found]

    for each in filters:
        name, exact = each["Name"], set(each.get("Values", []))
        if name not in paths and not name.startswith(("tag:", "tag-key")):
            raise Refusal("InvalidParameterValue", f"The filter '{name}' is invalid")
        patterns = [value for value in exact if "*" in value or "?" in value]
        resources = [
            resource
            for resource in resources
            if any(v in exact or any(like(v, p) for p in patterns) for v in values(resource, name))
        ]
    return list(resources)


def page(cloud, call, resources, key):
    """The token names a resource and not a position, as the listing may change between pages."""
    size = min(call.params.get("MaxResults", 1000), 1000 if call.exempt else cloud.page_size)
    after = call.params.get("NextToken", "")
    rest = sorted((r for r in resources if r[key] > after), key=lambda resource: resource[key])
    return rest[:size], rest[size - 1][key] if len(rest) > size else None


def pick(resources, ids, code, noun):
    """Those with these ids, or all if there are none."""
    if missing := [id for id in ids or [] if id not in resources]:
        raise Refusal(code, f"The {noun} '{', '.join(missing)}' does not exist")
    return [resources[id] for id in dict.fromkeys(ids or resources)]
