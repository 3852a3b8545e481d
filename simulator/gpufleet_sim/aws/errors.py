"""AWS's errors, in its JSON protocol and in the XML of STS, Auto Scaling and EC2."""

from secrets import token_urlsafe
from xml.sax.saxutils import escape

from gpufleet_sim.http import Interrupt, Reply

STS_CALLS = ("GetCallerIdentity", "AssumeRole")
EC2_CALLS = ("DescribeInstances", "DescribeInstanceStatus", "DescribeCapacityReservations")
MACHINE_CALLS = (*EC2_CALLS, "DescribeAutoScalingGroups")
JSON_TYPE = {"Content-Type": "application/x-amz-json-1.1"}
XML_TYPE = {"Content-Type": "text/xml"}
_QUERY_ERRORS = {
    "AccessDeniedException": ("AccessDenied", 403),
    "UnrecognizedClientException": ("InvalidClientTokenId", 403),
    "InvalidSignatureException": ("SignatureDoesNotMatch", 403),
    "ExpiredTokenException": ("ExpiredToken", 403),
    "ThrottlingException": ("Throttling", 400),
}
_EC2_ERRORS = {
    "AccessDeniedException": ("UnauthorizedOperation", 403),
    "UnrecognizedClientException": ("AuthFailure", 401),
    "InvalidSignatureException": ("AuthFailure", 401),
    "ExpiredTokenException": ("RequestExpired", 400),
    "ThrottlingException": ("RequestLimitExceeded", 503),
    "ServiceUnavailable": ("Unavailable", 503),
}


def error_reply(call: str, code: str, message: str, status: int = 400) -> Reply:
    if call in EC2_CALLS:
        code, status = _EC2_ERRORS.get(code, (code, status))
        if code == "UnauthorizedOperation":
            message += f". Encoded authorization failure message: {token_urlsafe(300)}"
        error = f"<Error><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
        body = f"<Response><Errors>{error}</Errors><RequestID>simulated</RequestID></Response>"
        return Reply(body.encode(), status, XML_TYPE)
    if call not in (*STS_CALLS, *MACHINE_CALLS):
        return Reply({"__type": code, "Message": message}, status, JSON_TYPE)
    code, status = _QUERY_ERRORS.get(code, (code, status))
    error = f"<Error><Type>Sender</Type><Code>{code}</Code><Message>{escape(message)}</Message></Error>"
    return Reply(f"<ErrorResponse>{error}</ErrorResponse>".encode(), status, XML_TYPE)


def refuse(call: str, code: str, message: str) -> Interrupt:
    return Interrupt(error_reply(call, code, message))
