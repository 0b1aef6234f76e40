// Package config is the settings of the server and the agent, and how they are read from files, flags and the environment.
package config
