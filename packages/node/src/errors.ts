import { fromBinary } from "@bufbuild/protobuf";
import { Code, ConnectError } from "@connectrpc/connect";

import { ErrorInfoSchema } from "./generated/status_pb.js";

/** The base of the package's errors. */
export class CellhostError extends Error {
  override readonly name = this.constructor.name;
}

/** The private host could not be started. */
export class StartError extends CellhostError {}

/** A request failed. `code` names the gRPC status, and `reason` is the host's stable name for the cause. */
export class HostError extends CellhostError {
  constructor(
    message: string,
    readonly code: string,
    readonly reason = "",
    readonly metadata: Record<string, string> = {},
  ) {
    super(message);
  }
}

/** The request is wrong, and would fail again. */
export class InvalidRequest extends HostError {}

/** The token or certificate is missing or wrong, or does not allow this. */
export class NotAllowed extends HostError {}

/** The host has no such pause, call, turn or conversation. */
export class NotFound extends HostError {}

/** A limit was reached. `metadata.limit` names it. */
export class LimitExceeded extends HostError {}

/** The host, or something that it needs, cannot take the request now. */
export class Unavailable extends HostError {}

/** The host could not be reached, or the connection broke. The request may have been carried out in part. */
export class ConnectionLost extends Unavailable {}

/** Why a script failed. It is returned in `Result.error`, and not thrown. */
export class ScriptError extends CellhostError {
  constructor(
    message: string,
    /** Such as "syntax", "exception", "memory_limit", "cpu_limit" or "wall_time_limit". */
    readonly kind: string,
  ) {
    super(message);
  }
}

/** A turn failed or was interrupted. `kind` is the cause, such as "rate_limit", "invalid_output" or "canceled". */
export class TurnError extends CellhostError {
  constructor(
    message: string,
    readonly kind: string,
    readonly code = "",
    readonly retryable = false,
    readonly outcomeUnknown = false,
  ) {
    super(message);
  }
}

/** Throw it in a tool to give the script's Error further properties: `new ToolError("slow down", {retryAfter: 30})`. */
export class ToolError extends Error {
  constructor(
    message: string,
    readonly properties: Record<string, unknown> = {},
  ) {
    super(message);
  }
}

const BY_CODE: Record<string, typeof HostError> = {
  ALREADY_EXISTS: InvalidRequest,
  FAILED_PRECONDITION: InvalidRequest,
  INVALID_ARGUMENT: InvalidRequest,
  PERMISSION_DENIED: NotAllowed,
  UNAUTHENTICATED: NotAllowed,
  NOT_FOUND: NotFound,
  OUT_OF_RANGE: LimitExceeded,
  RESOURCE_EXHAUSTED: LimitExceeded,
  ABORTED: Unavailable,
  UNAVAILABLE: Unavailable,
};

export function refusal(refused: { code: number; message: string; reason: string; metadata: Record<string, string> }) {
  const { message, reason, metadata } = refused;
  const code = (Code[refused.code] ?? "Unknown")
    .replace(/\B[A-Z]/g, "_$&")
    .toUpperCase()
    .replace("CANCELED", "CANCELLED");
  let Kind = BY_CODE[code] ?? HostError;
  if (reason === "LIMIT_EXCEEDED") Kind = LimitExceeded;
  // The host gives a reason with every status of its own, so this one comes from the transport.
  if (!reason && ["UNAVAILABLE", "ABORTED", "CANCELLED", "INTERNAL", "UNKNOWN"].includes(code)) Kind = ConnectionLost;
  return new Kind(message, code, reason, metadata);
}

/** The package's error for one of the transport's. */
export function typed(error: unknown): HostError {
  const failure = ConnectError.from(error);
  const detail = failure.details.find((each) => "type" in each && each.type === "google.rpc.ErrorInfo");
  const info = detail && fromBinary(ErrorInfoSchema, detail.value as Uint8Array);
  return refusal({ reason: "", metadata: {}, ...info, code: failure.code, message: failure.rawMessage });
}

export function warn(message: string): void {
  process.emitWarning(message, "CellhostWarning");
}

/** From an adapter: it ends the run, and its cause is thrown to the program. */
export class ForTheProgram extends Error {}

const NOT_CALLED = "the tool was not called, because the approval was declined";

/** An adapter did not run the tool, because a person or a policy said no. */
export class Declined extends Error {
  constructor(reason?: string) {
    super(reason ? `${NOT_CALLED}: ${reason}` : NOT_CALLED);
  }
}
