/** The tools that best match some keywords. */
declare function searchTools(query: string, limit?: number): { name: string; description: string }[];
/** A tool's whole declaration. */
declare function describeTool(name: string): string;
