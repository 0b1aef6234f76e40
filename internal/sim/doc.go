// Package sim is the AWS simulator, the demo's world and what tests share. Neither the server nor the agent links it.
package sim
