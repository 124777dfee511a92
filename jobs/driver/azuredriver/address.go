package azuredriver

import (
	"cmp"
	"errors"
	"os"

	"github.com/couchflow/couchflow/jobs/driver"
	"github.com/couchflow/couchflow/jobs/internal/blocks"
)

func addresses() driver.Addresses {
	return driver.Addresses{Schemes: []string{"azure"}, Example: "azure://container/prefix", Parse: parseAddress}
}

// parseAddress takes the parameters account and endpoint. The other parameters are a SAS token.
func parseAddress(address string, _ driver.Env) (driver.Destination, error) {
	const connectionVariable, keyVariable = "AZURE_STORAGE_CONNECTION_STRING", "AZURE_STORAGE_KEY"
	d, query, err := blocks.ParseBucket(address, "container", "set "+connectionVariable)
	if err != nil {
		return d, err
	}
	if len(query) == 0 && os.Getenv(connectionVariable) != "" {
		d.Settings = append(d.Settings, blocks.Secret(connectionVariable, "", "connection_string"))
		return d, nil
	}

	endpoint, err := blocks.Endpoint("account_url", blocks.TakeParam(query, "endpoint", "account_url"))
	if err != nil {
		return d, err
	}
	account := cmp.Or(blocks.TakeParam(query, "account", "account_name"), os.Getenv("AZURE_STORAGE_ACCOUNT"))
	if account == "" && endpoint == nil {
		return d, errors.New("the storage account is not known; add ?account=NAME, or set AZURE_STORAGE_ACCOUNT or " + connectionVariable)
	}
	if account != "" {
		d.Settings = append(d.Settings, blocks.Set("account_name", account))
	}
	d.Settings = append(d.Settings, endpoint...)

	switch {
	case len(query) > 0 && !query.Has("sig"):
		return d, blocks.RefuseParams(query, "account, endpoint and those of a SAS token")
	case len(query) == 0 && os.Getenv(keyVariable) != "":
		d.Settings = append(d.Settings, blocks.Secret(keyVariable, "", "account_key"))
	default:
		d.Settings = append(d.Settings, blocks.Secret("AZURE_STORAGE_SAS_TOKEN", query.Encode(), "sas_token"))
	}
	return d, nil
}
