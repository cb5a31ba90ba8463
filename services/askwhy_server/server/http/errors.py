"""The errors that only HTTP has, and the HTTP status of every error."""

from http import HTTPStatus

from grpc import StatusCode

from askwhy.errors import AskwhyError, InvalidInput


class Forbidden(AskwhyError):
    """The request's Host or Origin header is not allowed."""

    status = StatusCode.PERMISSION_DENIED


class UnknownRoute(AskwhyError):
    """This server has no route at the request's path."""

    status = StatusCode.NOT_FOUND


class MethodNotAllowed(InvalidInput):
    """The route takes another HTTP method."""


class BodyTooLarge(InvalidInput):
    """The request's body exceeds a size limit."""


_STATUSES_BY_TYPE: dict[type[AskwhyError], HTTPStatus] = {
    MethodNotAllowed: HTTPStatus.METHOD_NOT_ALLOWED,
    BodyTooLarge: HTTPStatus(413),
}
_STATUSES_BY_CODE = {
    StatusCode.INVALID_ARGUMENT: HTTPStatus.BAD_REQUEST,
    StatusCode.FAILED_PRECONDITION: HTTPStatus.BAD_REQUEST,
    StatusCode.UNAUTHENTICATED: HTTPStatus.UNAUTHORIZED,
    StatusCode.PERMISSION_DENIED: HTTPStatus.FORBIDDEN,
    StatusCode.NOT_FOUND: HTTPStatus.NOT_FOUND,
    StatusCode.ABORTED: HTTPStatus.CONFLICT,
    StatusCode.RESOURCE_EXHAUSTED: HTTPStatus.TOO_MANY_REQUESTS,
    StatusCode.UNAVAILABLE: HTTPStatus.SERVICE_UNAVAILABLE,
    StatusCode.DEADLINE_EXCEEDED: HTTPStatus.GATEWAY_TIMEOUT,
}


def get_http_status(error: AskwhyError) -> HTTPStatus:
    status = _STATUSES_BY_TYPE.get(type(error)) or _STATUSES_BY_CODE.get(error.code())
    return status or HTTPStatus.INTERNAL_SERVER_ERROR
