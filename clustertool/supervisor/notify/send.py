"""Hand one message to one address. Nothing that leaves here, error or log, quotes the address."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import msgspec

from clustertool.config.cluster_file import ClusterConfig
from clustertool.config.notify import label_of
from clustertool.errors import ClusterToolError, InputError
from clustertool.supervisor.notify.message import Message
from clustertool.util.deadline import within

if TYPE_CHECKING:
    import apprise

SILENCE_S = 10.0
LIMIT_S = 40.0  # also for an endpoint that answers a byte at a time
# These want their own format, so a pasted webhook goes through Apprise. Some of its services claim
# a path on any host, and the user's own server must get the plain JSON, hence a list.
_SERVICE_HOSTS = re.compile(
    r"hooks\.slack(-gov)?\.com|discord(app)?\.com|ntfy\.sh|chat\.googleapis\.com"
    r"|.+\.logic\.azure\.com|.+\.api\.powerplatform\.com"
)
_STYLES = {"done": "success", "failed": "failure", "shutdown": "info", "test": "info"}
_FORMS = "For the forms, see https://github.com/caronc/apprise#supported-notifications"


class DeliveryError(ClusterToolError):
    pass


def check_addresses(config: ClusterConfig, secrets: Mapping[str, str]) -> None:
    """It contacts nothing."""
    for name in config.notify.names:
        if not secrets.get(name):
            raise InputError(
                f"{config.file}: `notify` names ${name}, which is not set. "
                "Export it, or write the address in its place."
            )
        try:
            _service_for(secrets[name])
        except DeliveryError as error:
            raise InputError(f"{config.file}: `notify`: {label_of(name)}: {error}") from None


def send(address: str, message: Message) -> None:
    within(LIMIT_S, "it", lambda: _send(address, message))


def send_to_each(addresses: Mapping[str, str], message: Message) -> dict[str, str]:
    """Returns each one's problem by its name, or nothing for one that took it."""
    with ThreadPoolExecutor(len(addresses) or 1) as pool:
        outcomes = {name: pool.submit(send, one, message) for name, one in addresses.items()}
    return {name: problem_of(outcome.exception()) for name, outcome in outcomes.items()}


def problem_of(error: BaseException | None) -> str:
    """Others' errors may quote the address, so only their kind is told."""
    if isinstance(error, ClusterToolError):
        return str(error).rstrip(".")
    return type(error).__name__ if error else ""


def _send(address: str, message: Message) -> None:
    if service := _service_for(address):
        _send_through(service, message)
    else:
        _post(address, message)


def _service_for(address: str) -> apprise.NotifyBase | None:
    """None for a plain POST."""
    for name in ("apprise", "urllib3"):  # their warnings quote addresses
        if (logger := logging.getLogger(name)).propagate:
            logger.propagate = False
            logger.addHandler(logging.NullHandler())
    scheme, separator, _ = address.lower().partition("://")
    if not separator:
        raise DeliveryError("it must begin with a scheme, such as https:// or ntfy://.")
    is_web = scheme in ("http", "https")
    if is_web and not _SERVICE_HOSTS.fullmatch(_host_of(address)):
        return None
    import apprise

    asset = apprise.AppriseAsset(
        app_id="clustertool",
        async_mode=False,
        service_timeout=0,  # with one of its own, it would share its threads among all addresses
        http_redirects=False,  # as in `_post`
        image_url_mask="",  # or each reader would fetch its icons from GitHub
        image_url_logo="",
    )
    try:
        service = apprise.Apprise.instantiate(address, asset)
    except Exception:  # each service has a parser of its own
        service = None
    if service is None and not is_web:
        raise DeliveryError(f"its scheme is unknown, or a part is missing or malformed. {_FORMS}")
    return service


def _host_of(address: str) -> str:
    try:
        parts = urlsplit(address)
        if parts.hostname and parts.port != 0 and not re.search(r"\s", address):
            return parts.hostname
    except ValueError:
        pass
    raise DeliveryError("it is no web address. Check its host and port, and that it has no space.")


def _post(address: str, message: Message) -> None:
    import requests

    login = requests.utils.get_auth_from_url(address)
    try:
        # After a redirect it would be a GET, with no message, and pass for delivered.
        with requests.post(
            address,
            data=msgspec.json.encode(message),
            headers={"Content-Type": "application/json", "User-Agent": "clustertool"},
            auth=login if any(login) else lambda request: request,  # with none, ~/.netrc is used
            timeout=SILENCE_S,
            allow_redirects=False,
            stream=True,
        ) as response:
            status = response.status_code
    except (requests.exceptions.ProxyError, requests.exceptions.InvalidSchema) as error:
        why = _system_reason(error)
        raise DeliveryError(f"the proxy of this login cannot be reached or used{why}") from None
    except requests.Timeout:
        raise DeliveryError(f"it gave no answer in {SILENCE_S:g}s") from None
    except requests.exceptions.SSLError:
        raise DeliveryError("its TLS handshake or certificate is not valid") from None
    except requests.ConnectionError as error:
        raise DeliveryError(f"it cannot be reached{_system_reason(error)}") from None
    if not 200 <= status < 300:
        redirect = ", a redirect. Give the address that it leads to" * (300 <= status < 400)
        raise DeliveryError(f"it answered with HTTP {status}{redirect}")


def _system_reason(error: BaseException | None) -> str:
    while error:
        if isinstance(error, OSError) and error.errno and error.strerror:
            return f" ({error.strerror})"
        error = error.__cause__ or error.__context__
    return ""


def _send_through(service: apprise.NotifyBase, message: Message) -> None:
    import apprise

    title, _, body = message.text.partition("\n")
    said: list[str] = []
    is_sent = apprise.Apprise(service, asset=service.asset).notify(
        body,
        title,
        _STYLES.get(message.event, "warning"),
        body_format=apprise.NotifyFormat.TEXT,  # so that it escapes what would be markup
        log_callback=lambda entry, _: said.append(entry.message),
    )
    if not is_sent:
        status = re.search(r"\berror=([1-5]\d\d)\b", " ".join(said))
        why = f"answered with HTTP {status[1]}" if status else "refused it, or cannot be reached"
        raise DeliveryError(f"{service.service_name} {why}")
