"""The user's requests as HTTP messages, and the answers that they must get."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from urllib.parse import quote

import numpy as np

from model_repository_tools.sources.service import ServiceConfig
from tritongate.client import Client, ClientError
from tritongate.client.calls import PreparedCall
from tritongate.compare.local import ServableError, open_local
from tritongate.compare.requests import Request
from tritongate_core.compare.answers import Answer, CallFailure
from tritongate_core.compare.differences import Tolerance
from tritongate_core.compare.replies import RawReply
from tritongate_core.compare.verdict import History, Verdict, judge
from tritongate_core.errors import UserError

ROUTES = {"eas": "/api/predict/", "rest": "/v1/models/"}
_SERVABLE_ROUTE = "/model/"
_MAX_REQUESTS = 101  # A prime, so that a sample of every Nth reply meets them all.


class Workload:
    def __init__(
        self,
        service: ServiceConfig,
        requests: Sequence[Request],
        protocol: str,
        tolerance: Tolerance,
        warn: Callable[[str], None],
    ) -> None:
        """Runs the export on the requests, before any server competes for the memory."""
        places = np.linspace(0, len(requests) - 1, min(len(requests), _MAX_REQUESTS))
        self._requests = [requests[round(place)] for place in places]
        self._service, self._tolerance, self._warn = service, tolerance, warn
        self._histories: defaultdict[str, History] = defaultdict(dict)
        self._calls: list[tuple[Request, PreparedCall[Answer]]] = []
        self._repeats = True
        self._route = ROUTES[protocol]
        try:
            with open_local(service) as export:
                self._order = export.order = export.tensor_order()
                self._expected = self._ask(lambda request: export.answer(request.sample))
        except ServableError:  # It runs only in a server, so its answers under load are checked against its lone ones.
            self._route, self._order, self._expected = _SERVABLE_ROUTE, None, {}

    @property
    def rows(self) -> int:
        """Those of the largest request."""
        values = [value for request in self._requests for value in request.sample.values.values()]
        return max([1, *(len(value) for value in values if isinstance(value, list) or np.ndim(value))])

    def messages(self, port: int, token: str) -> list[bytes]:
        """The first call needs a running gateway, which tells the inputs' types."""
        path = self._route + quote(self._service.name, safe="")
        if not self._calls:
            url = f"http://127.0.0.1:{port}{path}"
            with Client(url, token=token, eas_body=self._service.policy.eas_body) as client:
                try:
                    self._expected = self._expected or self._ask(lambda one: client.send(self._prepare(client, one)))
                    self._calls = [(request, self._prepare(client, request)) for request in self._expected]
                    for request, call in self._calls:
                        self._check(request, client.send(call))
                except (ClientError, ValueError) as error:
                    raise UserError(f"the requests cannot be sent to {path}: {error}") from None
        head = "POST {} HTTP/1.1\r\nHost: localhost\r\nAuthorization: {}\r\nContent-Length: {}\r\n\r\n"
        calls = [(path + call.route, call.body or b"") for _, call in self._calls]
        return [head.format(route, token, len(body)).encode() + body for route, body in calls]

    def check(self, replies: Iterable[tuple[int, RawReply]]) -> None:
        """Raises UserError for a wrong answer. Each reply comes with the number of its message."""
        for number, reply in replies:
            request, call = self._calls[number]
            try:
                self._check(request, call.read(reply))
            except (ClientError, ValueError) as error:
                raise UserError(f"{request.name} got a wrong answer: {error}") from None

    def _check(self, request: Request, answer: Answer) -> None:
        if self._repeats and (difference := self._difference(request, self._expected[request], answer)):
            advice = "see `tritongate compare`, and give --rtol or --atol if it is only rounding"
            raise UserError(f"{request.name} got a wrong answer ({difference}); {advice}")

    def _difference(self, request: Request, one: Answer, other: Answer) -> str:
        found = judge(one, other, self._tolerance, self._histories[request.sample.signature])
        return found.reason if found.verdict is Verdict.DIFFERENT else ""

    def _ask(self, answer: Callable[[Request], Answer]) -> dict[Request, Answer]:
        """The right answer to each request that has one."""
        answers = {request: answer(request) for request in self._requests}
        failures = {one: part for one in answers for part in answers[one].parts if isinstance(part, CallFailure)}
        for request, failure in list(failures.items())[:1]:
            if len(failures) == len(answers):
                raise UserError(f"no request is answered; {request.name} gives: {failure.text}")
            self._warn(f"{len(failures)} of the requests fail, and are left out; {request.name} gives: {failure.text}")
        answers = {request: one for request, one in answers.items() if request not in failures}
        for request, one in answers.items():  # The default tolerance then knows all the values.
            self._difference(request, one, one)
        first = next(iter(answers))
        if self._difference(first, answers[first], answer(first)):
            self._warn("the model is random or keeps state, so its answers are not checked")
            self._repeats = False
        return answers

    def _prepare(self, client: Client, request: Request) -> PreparedCall[Answer]:
        order = None if client.target.by_position else self._order
        return client.prepare(request.sample.named(*order) if order else request.sample)
