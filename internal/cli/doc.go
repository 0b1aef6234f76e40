// Package cli is the command lines of the four programs, and their terminal output.
//
// A command here parses flags and prints a report. The work itself belongs in another folder,
// unless it only strings RPCs together, as package rotate does.
package cli
