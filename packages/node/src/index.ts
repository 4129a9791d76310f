export { AgentClient, type AgentOptions, type TurnOptions, type TurnSettings, type WatchOptions } from "./agent.js";
export { CodeMode, type CodeModeOptions, type ResumeOptions } from "./code-mode.js";
export {
  CellhostError,
  ConnectionLost,
  HostError,
  InvalidRequest,
  LimitExceeded,
  NotAllowed,
  NotFound,
  ScriptError,
  StartError,
  ToolError,
  TurnError,
  Unavailable,
} from "./errors.js";
export type { HostOptions, Limits, Options, Rule, RunOptions, Tls } from "./options.js";
export { Result, type Call, type Media, type Paused } from "./result.js";
export { tool, type Invocation, type JsonSchema, type Tool, type Tools } from "./tools.js";
export type { Approval, Decision } from "./turn-answers.js";
export type { Image, Turn, TurnEvent, TurnResult } from "./turn.js";
