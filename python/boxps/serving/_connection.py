"""A client's calls to one task."""

import json
import time
from typing import Any

from pyarrow import flight

from boxps.serving import _forks, _wire

_FIRST_PAUSE = 0.002
_LONGEST_PAUSE = 0.1
_CHANNEL = [
    # Or a new channel would inherit the wait of the one that has failed.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.enable_http_proxy", 0),
]


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._end = time.monotonic() + seconds

    def left(self) -> float:
        return self._end - time.monotonic()

    def pause(self) -> bool:
        """Waits before another try, longer as time goes on. False if none would fit."""
        pause = min(max((self.seconds - self.left()) / 4, _FIRST_PAUSE), _LONGEST_PAUSE)
        if self.left() < 2 * pause:
            return False
        time.sleep(pause)
        return True


class Connection:
    def __init__(self, target: str, token: str | None, roots: bytes | None) -> None:
        self.target = target
        self._roots = roots
        self._headers = [] if token is None else [(b"authorization", f"Bearer {token}".encode())]
        self._channel = self._connect()

    def call(self, action: _wire.Action, body: Any, deadline: Deadline) -> _wire.Reply:
        while True:
            try:
                return self._call_once(action, body, deadline)
            except (_wire.BusyError, ConnectionError) as error:
                # Only a busy server is known to have left a push undone.
                may_repeat = action.name != "push" or isinstance(error, _wire.BusyError)
                if not (may_repeat and deadline.pause()):
                    raise

    def close(self) -> None:
        self._channel.close()

    def _call_once(self, action: _wire.Action, body: Any, deadline: Deadline) -> _wire.Reply:
        options = flight.FlightCallOptions(
            timeout=max(deadline.left(), 1e-3), headers=self._headers
        )
        caveat = "; the push may or may not have been applied" if action.name == "push" else ""
        channel = self._channel
        try:
            header, *values = channel.do_action(flight.Action(action.type, body), options)
        except flight.FlightUnauthenticatedError:
            raise PermissionError(f"{self.target}: the token is missing or wrong") from None
        except flight.FlightTimedOutError:
            # gRPC would go on using a connection that has died in silence.
            self._replace(channel)
            message = f"{self.target} did not answer within {deadline.seconds:g} seconds{caveat}"
            raise TimeoutError(message) from None
        except flight.FlightError as error:
            if (sent := _wire.revive(error.extra_info)) is not None:
                if action.type != action.name and str(sent).startswith(_wire.UNKNOWN_ACTION):
                    sent = ValueError(
                        f"{self.target} serves only a default table, and not {action.table!r}; "
                        "upgrade its boxps"
                    )
                raise sent from None
            self._replace(channel)
            raise ConnectionError(f"{self.target} cannot be reached{caveat}: {error}") from None
        return _wire.Reply(json.loads(header.body.to_pybytes()), values[0].body if values else None)

    def _replace(self, failed: Any) -> None:
        """It is not closed, since other threads' calls may yet be answered on it."""
        if self._channel is failed:
            self._channel = self._connect()

    def _connect(self) -> Any:
        _forks.check()
        options = {"tls_root_certs": self._roots, "generic_options": _CHANNEL}
        return _forks.register(flight.FlightClient(self.target, **options))
