// Package diagnose is the commands that say what is wrong and change nothing: doctor, check-expiration and inspect.
//
// To add a doctor check, write a method on exam in package doctor, and list it in examine.go.
package diagnose
