package awssim

import (
	"cmp"
	"net/http"
)

const (
	stsVersion   = "2011-06-15"
	stsNamespace = "https://sts.amazonaws.com/doc/" + stsVersion + "/"
	jsonType     = "application/json" // STS answers in JSON when asked to
)

func serveSTS(call *call, caller *identity) (response, *apiError) {
	params, refusal := call.params()
	if refusal != nil {
		return response{}, refusal
	}
	action, version := params.Get("Action"), cmp.Or(params.Get("Version"), "NO_VERSION_SPECIFIED")
	if action == "" {
		return response{}, badRequest("MissingAction", "Missing Action")
	}
	if action != "GetCallerIdentity" || version != stsVersion {
		return response{}, badRequest("InvalidAction", "Could not find operation %s for version %s", action, version)
	}
	if call.Header.Get("Accept") == jsonType {
		return jsonResponse(http.StatusOK, jsonType, map[string]map[string]map[string]string{
			"GetCallerIdentityResponse": {
				"GetCallerIdentityResult": {"Arn": caller.arn, "UserId": caller.userID, "Account": caller.account},
				"ResponseMetadata":        {"RequestId": call.requestID},
			},
		}), nil
	}
	var x xmlWriter
	x.raw(`<GetCallerIdentityResponse xmlns="`, stsNamespace, `">`)
	x.element("GetCallerIdentityResult", func() {
		x.text("Arn", caller.arn)
		x.text("UserId", caller.userID)
		x.text("Account", caller.account)
	})
	x.element("ResponseMetadata", func() { x.text("RequestId", call.requestID) })
	x.raw("</GetCallerIdentityResponse>\n")
	return x.response(http.StatusOK), nil
}

func stsError(call *call, e *apiError) response {
	blame := "Sender"
	if e.status >= http.StatusInternalServerError {
		blame = "Receiver"
	}
	if call.Header.Get("Accept") == jsonType {
		return jsonResponse(e.status, jsonType, map[string]any{
			"Error":     map[string]string{"Type": blame, "Code": e.code, "Message": e.message},
			"RequestId": call.requestID,
		})
	}
	var x xmlWriter
	x.raw(`<ErrorResponse xmlns="`, stsNamespace, `">`)
	x.element("Error", func() {
		x.text("Type", blame)
		x.text("Code", e.code)
		x.text("Message", e.message)
	})
	x.text("RequestId", call.requestID)
	x.raw("</ErrorResponse>\n")
	return x.response(e.status)
}
