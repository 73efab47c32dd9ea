"""As much of IAM's policy language as the product could use. The rest is an error.

Unit tests use it too, so it must not import moto.
"""

import re


def like(value, pattern):
    """AWS's wildcards, which are * and ? alone."""
    expression = re.escape(pattern).replace(r"\*", ".*").replace(r"\?", ".")
    return bool(re.fullmatch(expression, value, re.DOTALL))


_COMPARISONS = {
    "StringEquals": str.__eq__,
    "StringLike": like,
    "ArnEquals": like,
    "ArnLike": like,
    "Bool": str.__eq__,
}


def decide(documents, action, resource, context):
    """One of the answers of SimulatePrincipalPolicy."""
    context = {key.lower(): value for key, value in context.items()}
    effects = {
        statement["Effect"]
        for document in documents
        for statement in _many(document["Statement"])
        if _covers(statement, "Action", action, str.lower)
        and _covers(statement, "Resource", resource, str)
        and all(
            _holds(operator, context.get(key.lower()), wanted)
            for operator, conditions in statement.get("Condition", {}).items()
            for key, wanted in conditions.items()
        )
    }
    return "explicitDeny" if "Deny" in effects else "allowed" if effects else "implicitDeny"


def _many(value):
    return value if isinstance(value, list) else [value]


def _covers(statement, part, value, fold):
    patterns = _many(statement[part] if part in statement else statement[f"Not{part}"])
    return any(like(fold(value), fold(pattern)) for pattern in patterns) == (part in statement)


def _holds(operator, actual, wanted):
    wanted = [str(value).lower() if isinstance(value, bool) else value for value in _many(wanted)]
    if operator == "Null":
        return str(actual is None).lower() in wanted
    quantifier, _, name = operator.rpartition(":")
    negated = "Not" in name
    compare = _COMPARISONS[name.removesuffix("IfExists").replace("Not", "")]
    if actual is None:
        vacuous = quantifier == "ForAllValues" if quantifier else negated
        return vacuous or name.endswith("IfExists")
    results = [any(compare(value, each) for each in wanted) != negated for value in _many(actual)]
    return all(results) if quantifier == "ForAllValues" else any(results)
