// Draws openapi.json with Swagger UI. `make swagger-ui` renews the files in swagger-ui/.

const dark = matchMedia("(prefers-color-scheme: dark)");
const followTheme = () => document.documentElement.classList.toggle("dark-mode", dark.matches);
dark.addEventListener("change", followTheme);
followTheme();

// Only the browser knows the path under which a proxy serves the daemon.
const servers = [{ url: new URL(".", location).href.slice(0, -1) }];
const viewer = document.getElementById("viewer");

try {
  const answer = await fetch("openapi.json");
  if (!answer.ok) throw new Error(await answer.text());
  SwaggerUIBundle({
    domNode: viewer,
    spec: { ...(await answer.json()), servers },
    deepLinking: true,
    tryItOutEnabled: true,
    displayRequestDuration: true,
    defaultModelExpandDepth: 2, // So that a Schema tab shows what each field means.
    defaultModelsExpandDepth: 0,
    validatorUrl: null,
    persistAuthorization: false,
    queryConfigEnabled: false,
  });
} catch (error) {
  viewer.textContent = `The reference failed to load: ${error.message}`;
}
